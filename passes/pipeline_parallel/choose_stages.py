"""Divide the graph of a dry run into pipeline stages of balanced cost."""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import networkx as nx
from torch import fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pipeline_parallel.crossings import Crossings, find_crossings
from lorapass.passes.rates import POINTWISE_PER_FEATURE
from lorapass.runtime.core.traits import Trait

# A stage may be this much slower than the best balance allows, if that lets fewer bytes cross.
_SLACK = 1.02
# Costs are multiply-adds per token. Attention's are those in a row of this many tokens.
_ASSUMED_LENGTH = 512


@dataclass(frozen=True)
class StageUnit:
    """The work between two neighbouring cut points. `linears` are the weights of its matmuls."""

    weights: tuple[str, ...]
    cost: float
    bytes_after: float
    linears: tuple[str, ...] = ()


def find_blocks(
    program: Program, adapted: Collection[str], trained: Collection[str]
) -> list[StageUnit]:
    """The units that stages are made of: each attention, each MLP, and the head with its loss.

    No adapter and no trained weight is on both sides of a cut, so each has one owner.
    """
    matrices = {
        node: name
        for node, name in program.names.items()
        if type_of(node).ndim > 1 or name in trained
    }
    crossings = find_crossings(program.graph, matrices, ())
    nodes = crossings.activations
    uses = [[matrices[s] for s in node.all_input_nodes if s in matrices] for node in nodes]
    positions: dict[str, list[int]] = defaultdict(list)
    for index, names in enumerate(uses):
        for name in names:
            if name in trained or (
                name in adapted and not has_trait(nodes[index], Trait.EMBEDDING)
            ):
                positions[name].append(index)
    spans = [(at[0], at[-1]) for at in positions.values() if len(at) > 1]
    cuts = [cut for cut in _cut_points(crossings) if not any(a <= cut < b for a, b in spans)]
    ends = [*cuts, len(nodes) - 1]
    tokens = statistics.mode([_rows(node) for node in nodes if _is_linear(node)] or [1])
    return [
        StageUnit(
            tuple(dict.fromkeys(itertools.chain.from_iterable(uses[start + 1 : end + 1]))),
            sum(_cost(node, tokens) for node in nodes[start + 1 : end + 1]),
            crossings.bytes_after(end),
            tuple(n for i in range(start + 1, end + 1) if _is_linear(nodes[i]) for n in uses[i]),
        )
        for start, end in itertools.pairwise([-1, *ends])
    ]


def _cut_points(crossings: Crossings) -> list[int]:
    """Between neighbouring linears, the narrowest point, if no more than the stream crosses it.

    Inside a block, the block's input waits for its result, so more crosses than on either side.
    """
    linears = [i for i, node in enumerate(crossings.activations) if _is_linear(node)]
    gaps = [min(range(a, b), key=crossings.bytes_after) for a, b in itertools.pairwise(linears)]
    counts = [len(crossings.live[gap]) for gap in gaps]
    return [
        gap
        for index, gap in enumerate(gaps)
        if crossings.bytes_after(gap) < math.inf and not _is_inside_block(counts, index)
    ]


def _is_inside_block(counts: Sequence[int], index: int, reach: int = 6) -> bool:
    """Whether fewer values cross nearby on both sides. `counts` has that number for each gap."""

    def is_narrower(side: Sequence[int]) -> bool:
        return min(side) < counts[index] if len(side) == reach else min([1, *side]) < counts[index]

    before, after = counts[max(index - reach, 0) : index], counts[index + 1 : index + 1 + reach]
    return is_narrower(before) and is_narrower(after)


def _is_linear(node: fx.Node) -> bool:
    return has_trait(node, Trait.LIFTED_LINEAR) and not has_trait(node, Trait.EXPERTS)


def _rows(node: fx.Node) -> int:
    return math.prod(type_of(node).shape[:-1])


def _cost(node: fx.Node, tokens: int) -> float:
    """The multiply-adds of a node for each of the batch's `tokens`."""
    if has_trait(node, Trait.LIFTED_LINEAR):
        cols, rows = type_of(operands(node).x).shape[-1], type_of(node).shape[-1]
        if has_trait(node, Trait.EXPERTS):  # A token passes through only some of them.
            return rows * cols * _rows(node) / max(tokens, 1)
        return rows * (cols + POINTWISE_PER_FEATURE)
    if has_trait(node, Trait.ATTENTION) and is_tensor(node):
        # Two products over half of the keys, and a backward pass of twice a linear's.
        return 2 * _ASSUMED_LENGTH * math.prod(type_of(node).shape[-3::2])
    if has_trait(node, Trait.EMBEDDING):
        return 0
    weights = (s for s in node.all_input_nodes if is_tensor(s) and type_of(s).is_parameter)
    return sum(math.prod(type_of(w).shape) for w in weights)


def balance(blocks: Sequence[StageUnit], stages: int) -> list[int]:
    """Each stage's first block: the slowest stage is as quick as can be, then few bytes cross."""
    until = [0.0, *itertools.accumulate(block.cost for block in blocks)]
    loads = sorted({b - a for a, b in itertools.combinations(until, 2)})
    best = loads[bisect.bisect_left(loads, True, key=lambda load: _fits(until, load, stages))]
    choices: nx.DiGraph[tuple[int, int]] = nx.DiGraph()
    starts = {0}
    for stage in range(stages):
        for start in starts:
            for end in range(start + 1, bisect.bisect_right(until, until[start] + best * _SLACK)):
                crossing = blocks[end - 1].bytes_after if end < len(blocks) else 0
                # Among cuts of equal bytes, the most even stages.
                unevenness = ((until[end] - until[start]) / max(until[-1], 1)) ** 2
                choices.add_edge((stage, start), (stage + 1, end), weight=crossing + unevenness)
        starts = {end for reached, end in choices if reached == stage + 1}
    path = nx.shortest_path(choices, (0, 0), (stages, len(blocks)), weight="weight")
    return [start for _, start in path[:-1]]


def _fits(until: Sequence[float], load: float, stages: int) -> bool:
    """Whether so many stages of at most `load` cover the units, whose running costs are `until`."""
    end = 0
    for _ in range(stages):
        end = bisect.bisect_right(until, until[end] + load * (1 + 1e-12)) - 1
    return end == len(until) - 1
