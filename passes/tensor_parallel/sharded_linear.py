"""Spell a sharded linear with its collectives, from a whole input to a whole result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.program import TensorType, call, cast, item, type_of
from lorapass.runtime.core.sharding import COLUMN, Peers, Sharding, indices_in
from lorapass.runtime.ops.collectives import Enter, GatherFeatures, SumRanks, TakeShard
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.ops.sharded.linear import ShardedLinears


def lower_sharded(
    node: fx.Node, site: Site, arithmetic: torch.dtype, x: fx.Node, operands: Any
) -> fx.Node:
    """The node that stands for `node`'s result."""
    sharding, result = site.sharding, type_of(node)
    assert sharding is not None
    op = ShardedLinears((site,), arithmetic)
    rest = ([_with_adapter_entered(node, sharding.peers, operands)], [result.dtype])
    if sharding.role == COLUMN:
        local = call(node, op, (x, *rest), (_with_width(result, sharding.own_count),))
        return call(node, GatherFeatures(sharding), (item(node, local, 0),), result)
    return item(node, call(node, op, (_own_inputs(node, sharding, x), *rest), (result,)), 0)


def lower_sharded_experts(
    node: fx.Node, op: LoraExperts, x: fx.Node, operands: Any, routing: Any
) -> fx.Node:
    """The same for a stack, whose op has no collective of its own."""
    result, operands = type_of(node), _with_adapter_entered(node, op.peers, operands)
    routing = Routing(*routing)
    if routing.weights is not None:
        routing = routing._replace(weights=entered(node, op.peers, [routing.weights])[0])
    if op.is_row:
        x, kind = _own_inputs(node, op.sharding, x), result.but(dtype=torch.float32)
    else:
        (x,), kind = entered(node, op.peers, [x]), _with_width(result, op.sharding.own_count)
    local = item(node, call(node, op, (x, [operands], [kind.dtype], tuple(routing)), (kind,)), 0)
    if not op.is_row:
        return call(node, GatherFeatures(op.sharding), (local,), result)
    return cast(node, call(node, SumRanks(op.peers), (local,), kind), result.dtype)


def _with_adapter_entered(before: fx.Node, peers: Peers, tensors: Any) -> tuple[Any, ...]:
    operands = Operands(*tensors)
    if operands.a is not None:
        a, b = entered(before, peers, [operands.a, operands.b])
        operands = operands._replace(a=a, b=b)
    return tuple(operands)


def _own_inputs(before: fx.Node, sharding: Sharding, x: fx.Node) -> fx.Node:
    own = tuple(indices_in(sharding.own_ranges).tolist())
    take = TakeShard(type_of(x).ndim - 1, sharding.features, own)
    kind = _with_width(type_of(x), len(own))
    return call(before, take, entered(before, sharding.peers, [x]), kind)


def entered(before: fx.Node, peers: Peers, values: Sequence[Any]) -> list[Any]:
    """The values as local ones. Without a gradient they need nothing."""
    trained = [value for value in values if type_of(value).requires_grad]
    if not trained:
        return list(values)
    node = call(before, Enter(peers), trained, tuple(type_of(value).but() for value in trained))
    items = {value: item(before, node, index) for index, value in enumerate(trained)}
    return [items.get(value, value) for value in values]


def _with_width(kind: TensorType, width: int) -> TensorType:
    return kind.but(shape=(*kind.shape[:-1], width))
