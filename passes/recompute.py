"""Trade time for memory: drop a region's activations and compute them again in backward."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from torch import fx

from lorapass.passes.analysis.residual_blocks import segments
from lorapass.passes.ir.edit import call, extract, item
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, traits_of
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import needs_gradient, types_in, value_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.recompute import Recomputed


@dataclass(frozen=True)
class Recompute:
    """Wraps what the model itself checkpoints or, with `everything`, each segment.

    If the variant has a set `recomputed`, it wraps each segment too. One is then recomputed only
    while that set has the names of its weights.
    """

    everything: bool
    name = "recompute"

    def apply(self, program: Program) -> None:
        chosen = program.variant.recomputed
        everything = self.everything or chosen is not None
        regions = _regions(program, everything)
        if everything and not regions and _count_linears(program.nodes) > 2:
            program.skip(
                "graph", self, "it has no block of linears whose interior could be dropped"
            )
        for region in regions:
            if not _trains(region):
                continue
            if changed := _changed_inputs(region):
                cost = "it is not recomputed, so it keeps its activations"
                reason = f"{cost}: its input {changed[0].name} is changed in place"
                program.skip(f"region from {region[0].name}", self, reason)
            else:
                _wrap(program, region, chosen)


def _regions(program: Program, everything: bool) -> list[list[fx.Node]]:
    if everything:
        return list(filter(_has_interior, segments(program)))
    runs = itertools.groupby(program.nodes, key=lambda node: node.meta.get("recompute"))
    return [list(run) for mark, run in runs if mark is not None]


def can_recompute(segment: Sequence[fx.Node]) -> bool:
    """Whether recomputing this block would be right, and would save memory."""
    return _has_interior(segment) and _trains(segment) and not _changed_inputs(segment)


def _has_interior(segment: Sequence[fx.Node]) -> bool:
    """Whether it has activations to drop. A lone linear saves its input, which a region keeps."""
    is_head = any(has_trait(node, Trait.FUSED_LOSS | Trait.LAZY) for node in segment)
    return _count_linears(segment) > 1 and not is_head


def _count_linears(nodes: Sequence[fx.Node]) -> int:
    return sum(has_trait(node, Trait.LINEAR) for node in nodes)


def _trains(region: Sequence[fx.Node]) -> bool:
    return any(map(needs_gradient, region))


def _changed_inputs(region: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(region)
    inputs = (s for node in region for s in node.all_input_nodes if s not in inside)
    return [source for source in inputs if any(each.mutated for each in types_in(source))]


def last_linears(region: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The linears whose results a region only adds up. They need not be multiplied again."""
    matters: dict[fx.Node, bool] = {}
    for node in reversed(region):
        is_read = any(matters.get(user, False) for user in node.users)
        is_index = any(not tensor_type.dtype.is_floating_point for tensor_type in types_in(node))
        matters[node] = is_read or is_index or not has_trait(node, Trait.SAVES_NO_VALUES)
        # One with a collective has to repeat that.
        if (Trait.LINEAR | Trait.RANK_LOCAL) in traits_of(node) and not is_read:
            yield node


def _wrap(program: Program, region: list[fx.Node], chosen: Set[str] | None) -> None:
    """Replace the nodes of `region` by one op that holds them."""
    # Which tokens are live must not be decided again, perhaps otherwise, in backward.
    starts = (at + 1 for at, node in enumerate(region) if has_trait(node, Trait.RUNS_ONCE))
    if start := next(starts, 0):
        region = region[start + len(region[start - 1].users) :]
    inside = set(region)
    for node in last_linears(region):
        operands(node).ends_region = True
    results = [node for node in region if any(user not in inside for user in node.users)]
    body, inputs = extract(program, region, tuple(results))
    following = region[-1].next
    weights = {program.names[source] for source in inputs if source in program.names}
    is_wanted = None if chosen is None else functools.partial(operator.le, weights, chosen)
    wrapped = call(following, Recomputed(body, is_wanted), inputs, tuple(map(value_of, results)))
    for index, result in enumerate(results):
        result.replace_all_uses_with(item(following, wrapped, index), lambda u: u not in inside)
    for node in reversed(region):
        program.graph.erase_node(node)
