"""A bound weight formed whole: for merging, for saving, and for a use other than its matmul."""

import torch
from torch import Tensor

from lorapass.runtime.core.sharding import COLUMN
from lorapass.runtime.ops.collectives import group_of
from lorapass.runtime.ops.linear.site import Site


def decoded_base(site: Site, stored: Tensor) -> Tensor:
    """The whole frozen `[out, in]` matrix, or stack, in fp32. If sharded, a collective call."""

    def decoded(matrix: Tensor) -> Tensor:
        weight = site.format.decode(site.matrix(matrix))
        return weight if site.sharding is None else _whole_matrix(site, weight)

    return site.for_each_matrix(decoded, stored)


def add_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`W + s B A` in fp32, for a matrix or a stack."""
    add = torch.addmm if weight.ndim == 2 else torch.baddbmm
    return add(weight.float(), b.float(), a.float(), alpha=scale)


def merged_weight(
    site: Site,
    dtype: torch.dtype,
    stored: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    rescale: Tensor | None,
) -> Tensor:
    """The weight as the model sees it: `W + s B A`, each output times DoRA's `rescale`."""
    with torch.autocast(stored.device.type, enabled=False):
        weight = decoded_base(site, stored)
        if a is not None and b is not None:
            weight = add_adapter(weight, a, b, site.scale)
    weight = weight if rescale is None else weight * rescale[:, None]
    return (weight.mT if site.transposed else weight).to(dtype).contiguous()


def _whole_matrix(site: Site, own: Tensor) -> Tensor:
    """The `[out, in]` matrix from each rank's decoded shard."""
    sharding = site.sharding
    assert sharding is not None
    if sharding.role == COLUMN:
        term = sharding.spread(own * sharding.is_first_holder()[:, None].to(own.device), 0)
    else:
        term = sharding.spread(own, 1)
    return group_of(sharding.tp_group).all_reduce(term)
