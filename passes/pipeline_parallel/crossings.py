"""What would have to travel if a graph were cut after each of its nodes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import writes_to
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.values import is_tensor, type_of, types_in
from lorapass.runtime.core.traits import Trait

# Stands for each dynamic size when bytes are compared.
_TYPICAL_SIZE = 64


@dataclass(frozen=True)
class Crossings:
    """The values that are live at each point at which a graph could be cut.

    `activations` are the nodes that only one stage can run, in order. Any stage can make the rest,
    such as masks and rotary tables, from the batch. `live[i]` has the activations up to the `i`-th
    that are read after it. It has an input that is written to from its first use to its last.
    """

    activations: list[fx.Node]
    live: list[tuple[fx.Node, ...]]

    def bytes_after(self, index: int) -> float:
        """What a cut after that activation would send. Infinite where none is possible."""
        values = self.live[index]
        # Two values that are written to may be views of each other.
        if not all(map(is_tensor, values)) or sum(type_of(v).mutated for v in values) > 1:
            return math.inf
        if any(value.op == "placeholder" for value in values):  # Each stage has its own.
            return math.inf
        types = map(type_of, values)
        return sum(math.prod(map(_typical, each.shape)) * each.dtype.itemsize for each in types)


def find_crossings(
    graph: fx.Graph, weights: Collection[fx.Node], results: Collection[fx.Node]
) -> Crossings:
    """A graph's crossings, if not every stage has the `weights`, and the last returns `results`."""
    activations = _activations(graph, weights)
    # Only the stage that writes to an input has its new values.
    written = {
        source
        for source in graph.find_nodes(op="placeholder")
        if not set(writes_to(source)).isdisjoint(activations)
    }
    if written:
        activations = _activations(graph, {*weights, *written})
    last_use: dict[fx.Node, float] = {}
    for index, node in enumerate(activations):
        last_use.update(dict.fromkeys(node.all_input_nodes, index))
    last_use.update(dict.fromkeys(results, math.inf))

    live: list[tuple[fx.Node, ...]] = []
    for index, node in enumerate(activations):
        inputs = (source for source in node.all_input_nodes if source in written)
        candidates = dict.fromkeys((*(live[-1] if live else ()), *inputs, node))
        live.append(tuple(value for value in candidates if last_use.get(value, 0) > index))
    return Crossings(activations, live)


def _activations(graph: fx.Graph, own_inputs: Collection[fx.Node]) -> list[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_written = any(tensor_type.mutated for tensor_type in types_in(node))
        reads_own = any(each in found or each in own_inputs for each in node.all_input_nodes)
        is_own = is_written or reads_own or has_trait(node, Trait.RANDOM)
        if is_own and node.op not in ("placeholder", "output"):
            found.add(node)
    return sorted(found)


def _typical(size: Any) -> float:
    if isinstance(size, int):
        return size
    coefficient, _ = size.as_coeff_Mul()
    return float(coefficient) * _TYPICAL_SIZE ** max(len(size.free_symbols), 1)
