"""A sharded weight outside a rewritten graph: whole values in, whole values out."""

from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.parallel.collectives import Enter, GatherFeatures, group_of
from lorapass.runtime.parallel.linear import ShardedLinears
from lorapass.runtime.sharding import COLUMN
from lorapass.runtime.sites import Operands, Site


def whole_linear(
    site: Site, arithmetic: torch.dtype, x: Tensor, operands: Operands, dtype: torch.dtype
) -> Tensor:
    sharding = site.sharding
    assert sharding is not None

    def entered(*values: Any) -> Any:
        is_trained = torch.is_grad_enabled() and any(value.requires_grad for value in values)
        return Enter(sharding.peers)(*values) if is_trained else values

    if operands.a is not None:
        a, b = entered(operands.a, operands.b)
        operands = operands._replace(a=a, b=b)
    op = ShardedLinears((site,), arithmetic)
    if sharding.role == COLUMN:
        return GatherFeatures(sharding)(op(x, [operands], [dtype])[0])
    return op(sharding.take(entered(x)[0], -1), [operands], [dtype])[0]


def whole_matrix(site: Site, own: Tensor) -> Tensor:
    """The `[out, in]` matrix from each rank's decoded shard."""
    sharding = site.sharding
    assert sharding is not None
    if sharding.role == COLUMN:
        term = sharding.spread(own * sharding.is_first_holder()[:, None].to(own.device), 0)
    else:
        term = sharding.spread(own, 1)
    return group_of(sharding.peers).all_reduce(term)
