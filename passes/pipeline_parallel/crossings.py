"""What would have to travel if a graph were cut after each of its nodes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import is_tensor, type_of, types_in

_RANDOM = ("dropout", "rand", "bernoulli", "multinomial")
# Stands for each dynamic size when bytes are compared.
_TYPICAL_SIZE = 64


@dataclass(frozen=True)
class Crossings:
    """`activations` are the nodes that only one stage can run, in order.

    Any stage can make the rest, such as masks and rotary tables, from the batch. `live[i]` has
    the activations up to the `i`-th that are read after it.
    """

    activations: list[fx.Node]
    live: list[tuple[fx.Node, ...]]

    def bytes_after(self, index: int) -> float:
        """Infinite where no cut is possible."""
        values = self.live[index]
        # Two values that are written to may be views of each other.
        if not all(map(is_tensor, values)) or sum(type_of(v).mutated for v in values) > 1:
            return math.inf
        kinds = map(type_of, values)
        return sum(
            math.prod(map(_typical, tensor_type.shape)) * tensor_type.dtype.itemsize
            for tensor_type in kinds
        )


def find_crossings(
    graph: fx.Graph, weights: Collection[fx.Node], results: Collection[fx.Node]
) -> Crossings:
    """`weights` are the inputs that not every stage has. `results` leave the last stage."""
    position: dict[fx.Node, int] = {}
    last_use: dict[fx.Node, float] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        sources = node.all_input_nodes
        is_written = any(tensor_type.mutated for tensor_type in types_in(node))
        is_own = is_written or op_name(node).startswith(_RANDOM)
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
