"""The tensor-parallel pass: keep values local from the columns to the row that follows them."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.graph_builder import entered
from lorapass.passes.ir.edit import erase_unused, insert
from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import tuple_item, type_of
from lorapass.passes.pattern import switches_mode
from lorapass.passes.tensor_parallel.dropout import dropout_shape, with_factors
from lorapass.passes.tensor_parallel.propagation.demands import (
    Demand,
    Everything,
    Split,
    covers,
    local_shape,
)
from lorapass.passes.tensor_parallel.propagation.regions import Region, RegionFinder
from lorapass.passes.tensor_parallel.propagation.rules import SHAPE, Local
from lorapass.runtime.core.sharding import Sharding, TpGroup, indices_in
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import CopyToRegion, GatherFeatures, TakeShard
from lorapass.runtime.ops.sharded.mean import MeanOverRanks


@dataclass(frozen=True)
class ShardRegions:
    """Cancels a column's all-gather against the row's slice, and makes the ops between local."""

    name = "shard-regions"

    def apply(self, program: Program) -> None:
        sizes = Sizes(program)
        finder = RegionFinder(
            program.graph,
            _gives,
            can_run=lambda node: sizes.can_build(getattr(node.meta.get("value"), "shape", None)),
        )
        regions: list[tuple[Any, fx.Node, Split, Region]] = []
        node: Any
        for node in program.nodes:
            if has_trait(node, Trait.LINEAR) and node.target.is_row:
                reader, x = _whole_input(node)
                wanted = _split_of(node.target.sharding, type_of(x).ndim - 1)
                regions.append((node, x, wanted, finder.before(reader, x, wanted)))
        for row, x, wanted, region in regions:
            if region.sources:
                rewrite = _Rewrite(sizes, row.target.tp_group, region)
                operands(row).x = rewrite.part_of(x, wanted, row)
        erase_unused(program)
        for row, _, _, region in regions:
            self._report(program, row, region)

    def _report(self, program: Program, row: Any, region: Region) -> None:
        """Report a row whose region leads to no column at all, although `decide` saw one."""
        if not region.sources and region.fallback_reasons:
            reason = (
                f"its input is gathered whole, which is slower: {region.fallback_reasons[0][1]}"
            )
            ((_, tensors),) = sites_of(row)
            program.skip(program.name_of(tensors.weight), self, reason)


def _whole_input(row: Any) -> tuple[fx.Node, fx.Node]:
    """The first of the ops that lowering has put before a row, and the value that it reads."""
    take = operands(row).x
    x = operands(take).x
    if (found := tuple_item(x)) and isinstance((copy := found[0]).target, CopyToRegion):
        return copy, operands(copy).values[found[1]]
    return take, x


def _split_of(sharding: Sharding, dim: int) -> Split:
    indices = tuple(tuple(indices_in(ranges).tolist()) for ranges in sharding.ranges)
    return Split(dim, sharding.features, indices)


def _held_by(gather: Any) -> Split:
    return _split_of(gather.target.sharding, type_of(gather).ndim - 1)


def _gives(node: fx.Node, wanted: Demand) -> bool | None:
    """For a column's all-gather, whether each rank has what it wants before it. Else None."""
    return covers(_held_by(node), wanted) if isinstance(node.target, GatherFeatures) else None


class _Rewrite:
    """Changes a region's nodes in place, so that each computes this rank's part."""

    def __init__(self, sizes: Sizes, tp_group: TpGroup, region: Region) -> None:
        self._sizes, self._tp_group = sizes, tp_group
        self._locals: dict[fx.Node, tuple[Any, Demand]] = {}
        # Of each whole value that has entered. That holds until a write or another gradient mode.
        self._first_readers: dict[fx.Node, fx.Node] = {}
        for source in region.sources:
            held = _held_by(source)
            is_all = covers(held, Everything())
            self._locals[source] = operands(source).x, Everything() if is_all else held
        for node, local in region.ops.items():
            self._localise(node, local)

    def part_of(self, node: fx.Node, wanted: Demand, before: fx.Node) -> fx.Node:
        """Exactly what is `wanted` of the value that `node` had."""
        first = self._first_readers.get(node)
        is_stale = first is not None and (type_of(node).mutated or switches_mode(first, before))
        if is_stale or node not in self._locals:
            self._locals[node] = entered(before, self._tp_group, [node])[0], Everything()
            self._first_readers[node] = before
        value, held = self._locals[node]
        if isinstance(wanted, Everything):
            return value
        tp_rank = self._tp_group.tp_rank
        have = tuple(range(wanted.period))
        if isinstance(held, Split):
            have, wanted = held.indices[tp_rank], wanted.with_period(held.period)
        if wanted.indices[tp_rank] == have:
            return value
        position = {index: at for at, index in enumerate(have)}
        take = TakeShard(wanted.dim, len(have), tuple(position[i] for i in wanted.indices[tp_rank]))
        return insert(before, take, value)

    def _localise(self, node: fx.Node, local: Local) -> None:
        mask_shape = dropout_shape(node)
        shape = local_shape(type_of(node).shape, local.held, self._tp_group.tp_rank)
        if local.respelling is not None:
            node.target, arguments = local.respelling
            if node.target is MeanOverRanks:
                (split,) = local.needs.values()
                assert isinstance(split, Split)
                node.target = MeanOverRanks(self._tp_group, split.period)
            node.op = "call_method" if isinstance(node.target, str) else "call_function"
            node.args = tuple(self._sizes.build(shape) if a is SHAPE else a for a in arguments)
            node.kwargs = {}
        parts = {source: self.part_of(source, need, node) for source, need in local.needs.items()}
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: parts.get(n, n))
        node.meta["value"] = type_of(node).but(shape=shape)
        if mask_shape is not None and isinstance(local.held, Split):
            with_factors(
                node, self._sizes, mask_shape, lambda whole: self.part_of(whole, local.held, node)
            )
        self._locals[node] = node, local.held
