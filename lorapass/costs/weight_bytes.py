"""The weights and adapters that each rank keeps, from the tensors of a weightless model."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from torch import nn

from lorapass.bind.bind import owner_of
from lorapass.bind.weight_property import stored_weight
from lorapass.decide.decisions import Decisions, Pipeline
from lorapass.runtime.ops.linear.site import Site


class HeldBytes(NamedTuple):
    """What one rank holds.

    `weights` and `trained` are the frozen and the trained bytes, in `trained_tensors` tensors.
    `largest_read` is the size of the largest tensor that loading converts.
    """

    weights: int
    trained: int
    trained_tensors: int
    largest_read: int


class _Tensor(NamedTuple):
    """A parameter or buffer, with its `bytes` on each tensor-parallel rank.

    `weight` is the first path of the parameter whose stage it shares, if there is one. `whole` is
    its size in the checkpoint, if it is not kept as it is read.
    """

    weight: str | None
    bytes: tuple[int, ...]
    whole: int
    is_trained: bool
    is_adapter: bool


class WeightBytes:
    """The sizes of a bound model's tensors, to be dealt to the ranks of any pipeline."""

    def __init__(self, weightless: nn.Module, decisions: Decisions) -> None:
        tp_ranks = range(decisions.plan.tp)
        sites = {each.shared_as: each.site for each in (*decisions.tables, *decisions.sites)}
        found: dict[int, _Tensor] = {}
        for path, (shared_as, shape, dtype) in decisions.parameters.items():
            stored, site = stored_weight(*owner_of(weightless, path)), sites.get(shared_as)
            sizes = tuple(
                round(stored.nbytes * _stored_share(site, tp_rank)) for tp_rank in tp_ranks
            )
            whole = dtype.itemsize * math.prod(shape)
            whole *= whole != stored.nbytes
            found[id(stored)] = _Tensor(shared_as, sizes, whole, stored.requires_grad, False)
        for path, tensor in itertools.chain(
            weightless.named_parameters(), weightless.named_buffers()
        ):
            # What binding adds to a weight is named after it.
            stems = (path[:end] for end in range(len(path), 0, -1) if path[end : end + 1] == "_")
            stem = next((stem for stem in stems if stem in decisions.parameters), None)
            is_trained = tensor.requires_grad
            weight = decisions.parameters[stem].shared_as if stem and is_trained else None
            sizes = (tensor.nbytes,) * len(tp_ranks)
            found.setdefault(id(tensor), _Tensor(weight, sizes, 0, is_trained, is_trained))
        self._tensors = list(found.values())

    def of_ranks(self, pipeline: Pipeline, pp: int) -> list[list[HeldBytes]]:
        """What each rank holds, by its pipeline rank and then its tensor-parallel rank."""
        by_rank: list[list[_Tensor]] = [[] for _ in range(pp)]
        for each in self._tensors:
            stages = pipeline.holders.get(each.weight or "", range(pp))
            for rank in {stage % pp for stage in (stages[-1:] if each.is_adapter else stages)}:
                by_rank[rank].append(each)
        tp_ranks = range(len(self._tensors[0].bytes))
        return [[_held(tensors, tp_rank) for tp_rank in tp_ranks] for tensors in by_rank]


def _held(tensors: list[_Tensor], tp_rank: int) -> HeldBytes:
    trained = [each.bytes[tp_rank] for each in tensors if each.is_trained]
    frozen = sum(each.bytes[tp_rank] for each in tensors if not each.is_trained)
    return HeldBytes(frozen, sum(trained), len(trained), max((t.whole for t in tensors), default=0))


@functools.lru_cache(maxsize=1024)
def _stored_share(site: Site | None, tp_rank: int) -> float:
    """The bytes of that rank's shard, over those of the one in `site`."""
    if site is None or site.sharding is None:
        return 1.0
    tp_group = site.sharding.tp_group._replace(tp_rank=tp_rank)
    theirs = site.sharded(dataclasses.replace(site.sharding, tp_group=tp_group))
    sizes = [math.prod(s.format.stored_shape) for s in (theirs, site)]
    return sizes[0] / max(sizes[1], 1)
