"""A sharded weight outside a rewritten graph: whole values in, whole values out."""

from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core.sharding import COLUMN, TpGroup
from lorapass.runtime.ops.collectives import (
    CopyToRegion,
    GatherFeatures,
    ReduceFromRegion,
    group_of,
)
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.ops.sharded.linear import ShardedLinears


def whole_linear(
    site: Site, compute_dtype: torch.dtype, x: Tensor, operands: Operands, dtype: torch.dtype
) -> Tensor:
    sharding = site.sharding
    assert sharding is not None
    operands = _with_adapter_entered(sharding.tp_group, operands)
    op = ShardedLinears((site,), compute_dtype)
    if sharding.role == COLUMN:
        return GatherFeatures(sharding)(op(x, [operands], [dtype])[0])
    return op(sharding.take(_entered(sharding.tp_group, x)[0], -1), [operands], [dtype])[0]


def whole_experts(
    op: LoraExperts, x: Tensor, operands: Operands, dtype: torch.dtype, routing: Routing
) -> Tensor:
    (x,), operands = _entered(op.tp_group, x), _with_adapter_entered(op.tp_group, operands)
    if not op.is_row:
        return GatherFeatures(op.sharding)(op(x, [operands], [dtype], routing)[0])
    (term,) = op(op.sharding.take(x, -1), [operands], [torch.float32], routing)
    return ReduceFromRegion(op.tp_group)(term).to(dtype)


def _entered(tp_group: TpGroup, *values: Any) -> Any:
    is_trained = torch.is_grad_enabled() and any(value.requires_grad for value in values)
    return CopyToRegion(tp_group)(*values) if is_trained else values


def _with_adapter_entered(tp_group: TpGroup, operands: Operands) -> Operands:
    if operands.a is None:
        return operands
    a, b = _entered(tp_group, operands.a, operands.b)
    return operands._replace(a=a, b=b)


def whole_matrix(site: Site, own: Tensor) -> Tensor:
    """The `[out, in]` matrix from each rank's decoded shard."""
    sharding = site.sharding
    assert sharding is not None
    if sharding.role == COLUMN:
        term = sharding.spread(own * sharding.is_first_holder()[:, None].to(own.device), 0)
    else:
        term = sharding.spread(own, 1)
    return group_of(sharding.tp_group).all_reduce(term)
