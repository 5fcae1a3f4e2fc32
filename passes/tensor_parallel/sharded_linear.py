"""Spell a sharded linear with its collectives, from a whole input to a whole result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, cast, item
from lorapass.passes.ir.values import type_of
from lorapass.runtime.core.sharding import COLUMN, Sharding, TpGroup, indices_in
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.collectives import (
    CopyToRegion,
    GatherFeatures,
    ReduceFromRegion,
    TakeShard,
)
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.ops.sharded.linear import ShardedLinears


def lower_sharded(
    node: fx.Node, site: Site, compute_dtype: torch.dtype, x: fx.Node, operands: Any
) -> fx.Node:
    """The node that stands for `node`'s result."""
    sharding, result = site.sharding, type_of(node)
    assert sharding is not None
    op = ShardedLinears((site,), compute_dtype)
    rest = ([_with_adapter_entered(node, sharding.tp_group, operands)], [result.dtype])
    if sharding.role == COLUMN:
        local = call(node, op, (x, *rest), (_with_width(result, sharding.own_count),))
        return call(node, GatherFeatures(sharding), (item(node, local, 0),), result)
    return item(node, call(node, op, (_own_inputs(node, sharding, x), *rest), (result,)), 0)


def lower_sharded_experts(
    node: fx.Node, op: LoraExperts, x: fx.Node, operands: Any, routing: Any
) -> fx.Node:
    """The same for a stack, whose op has no collective of its own."""
    result, operands = type_of(node), _with_adapter_entered(node, op.tp_group, operands)
    routing = Routing(*routing)
    if routing.weights is not None:
        routing = routing._replace(weights=entered(node, op.tp_group, [routing.weights])[0])
    if op.is_row:
        x, tensor_type = _own_inputs(node, op.sharding, x), result.but(dtype=torch.float32)
    else:
        (x,), tensor_type = (
            entered(node, op.tp_group, [x]),
            _with_width(result, op.sharding.own_count),
        )
    local = item(
        node,
        call(node, op, (x, [operands], [tensor_type.dtype], tuple(routing)), (tensor_type,)),
        0,
    )
    if not op.is_row:
        return call(node, GatherFeatures(op.sharding), (local,), result)
    return cast(
        node, call(node, ReduceFromRegion(op.tp_group), (local,), tensor_type), result.dtype
    )


def _with_adapter_entered(before: fx.Node, tp_group: TpGroup, tensors: Any) -> tuple[Any, ...]:
    operands = Operands(*tensors)
    if operands.a is not None:
        a, b = entered(before, tp_group, [operands.a, operands.b])
        operands = operands._replace(a=a, b=b)
    return tuple(operands)


def _own_inputs(before: fx.Node, sharding: Sharding, x: fx.Node) -> fx.Node:
    own = tuple(indices_in(sharding.own_ranges).tolist())
    take = TakeShard(type_of(x).ndim - 1, sharding.features, own)
    kind = _with_width(type_of(x), len(own))
    return call(before, take, entered(before, sharding.tp_group, [x]), kind)


def entered(before: fx.Node, tp_group: TpGroup, values: Sequence[Any]) -> list[Any]:
    """The values as local ones. Without a gradient they need nothing."""
    trained = [value for value in values if type_of(value).requires_grad]
    if not trained:
        return list(values)
    node = call(
        before, CopyToRegion(tp_group), trained, tuple(type_of(value).but() for value in trained)
    )
    items = {value: item(before, node, index) for index, value in enumerate(trained)}
    return [items.get(value, value) for value in values]


def _with_width(tensor_type: TensorType, width: int) -> TensorType:
    return tensor_type.but(shape=(*tensor_type.shape[:-1], width))
