"""What would have to travel if a graph were cut after each of its nodes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import fx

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
    that are read after it.
    """

    activations: list[fx.Node]
    live: list[tuple[fx.Node, ...]]

    def bytes_after(self, index: int) -> float:
        """What a cut after that activation would send. Infinite where none is possible."""
        values = self.live[index]
        # Two values that are written to may be views of each other.
        if not all(map(is_tensor, values)) or sum(type_of(v).mutated for v in values) > 1:
            return math.inf
        types = map(type_of, values)
        return sum(math.prod(map(_typical, each.shape)) * each.dtype.itemsize for each in types)


def find_crossings(
    graph: fx.Graph, weights: Collection[fx.Node], results: Collection[fx.Node]
) -> Crossings:
    """A graph's crossings, if not every stage has the `weights`, and the last returns `results`."""
    position: dict[fx.Node, int] = {}
    last_use: dict[fx.Node, float] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        sources = node.all_input_nodes
        is_written = any(tensor_type.mutated for tensor_type in types_in(node))
        is_own = is_written or has_trait(node, Trait.RANDOM)
        if is_own or any(source in position or source in weights for source in sources):
            position[node] = len(position)
            last_use.update((source, position[node]) for source in sources if source in position)
    last_use.update(dict.fromkeys(results, math.inf))
    live: list[tuple[fx.Node, ...]] = []
    for node, index in position.items():
        candidates = (*live[-1], node) if live else (node,)
        live.append(tuple(value for value in candidates if last_use.get(value, 0) > index))
    return Crossings(list(position), live)


def _typical(size: Any) -> float:
    if isinstance(size, int):
        return size
    coefficient, _ = size.as_coeff_Mul()
    return float(coefficient) * _TYPICAL_SIZE ** max(len(size.free_symbols), 1)
