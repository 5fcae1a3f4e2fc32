"""Compute dynamic sizes from the graph's inputs, without reading the tensors that have them."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from lorapass.passes.ir.edit import call
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.runtime.core.spans import even_spans, length
from lorapass.runtime.core.tensor_type import shard_of, with_counts

_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
}


class Sizes:
    """A builder of the nodes that compute dynamic sizes. Each stands once, at the graph's top."""

    def __init__(self, program: Program) -> None:
        inputs = [node for node in program.nodes if node.op == "placeholder"]
        self._last = inputs[-1] if inputs else None
        self._built: dict[Any, fx.Node] = {
            value_of(node): node for node in inputs if isinstance(value_of(node), sympy.Symbol)
        }
        self._dimensions = {
            size: (node, dim)
            for node in inputs
            if is_tensor(node)
            for dim, size in enumerate(type_of(node).shape)
            if type(size) is not int
        }

    def can_build(self, size: Any) -> bool:
        """Whether it is a size or a shape that follows from the inputs' sizes alone."""
        if isinstance(size, tuple):
            return all(self.can_build(part) for part in size)
        if isinstance(size, int | sympy.Integer):
            return True
        if not isinstance(size, sympy.Expr):
            return False
        if size in self._built or size in self._dimensions:
            return True
        return type(size).__name__ in _OPERATORS and self.can_build(size.args)

    def build(self, size: Any) -> Any:
        """An int or a node for a size; a tuple of those for a shape."""
        if isinstance(size, tuple):
            return tuple(self.build(part) for part in size)
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if size not in self._built:
            if size in self._dimensions:
                node = self._append("size", *self._dimensions[size])
            else:
                combine = functools.partial(self._append, _OPERATORS[type(size).__name__])
                node = functools.reduce(combine, self.build(size.args))
            node.meta["value"] = size
            self._built[size] = node
        return self._built[size]

    def _append(self, target: Any, *args: Any) -> fx.Node:
        assert self._last is not None
        self._last = call(self._last.next, target, args, None)
        self._last.meta.pop("recompute", None)
        return self._last


def known_sizes(program: Program, inputs: Sequence[Any]) -> dict[Any, int]:
    """Each symbol's value in one call. `inputs` need only tensors' shapes, and sizes' values."""
    known: dict[Any, Any] = {}
    for node, value in zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True):
        sizes = type_of(node).shape if is_tensor(node) else [value_of(node)]
        for size, number in zip(sizes, getattr(value, "shape", [value]), strict=False):
            if isinstance(size, sympy.Symbol):
                known[size] = number.node.hint if isinstance(number, torch.SymInt) else number
    return known


class SizeValues:
    """The numbers that dynamic sizes come to, given the `known` ones, on one of `ranks` ranks.

    `counts` has the values of the `PACKED_COUNTS`. Without them, all tokens are computed.
    """

    def __init__(
        self,
        known: Mapping[Any, int],
        ranks: int,
        tp_rank: int,
        counts: Mapping[Any, int] | None = None,
    ) -> None:
        self.known, self._ranks, self.tp_rank, self._counts = known, ranks, tp_rank, counts or {}

    def of(self, size: Any) -> Any:
        """The value of a size or a shape. Raises `TypeError` if it depends on data."""
        if isinstance(size, tuple):
            return tuple(map(self.of, size))
        if isinstance(size, int):
            return size
        return int(with_counts(size, self._counts).subs(self.known).replace(shard_of, self._own))

    def _own(self, tokens: Any) -> Any:
        return sympy.Integer(length(even_spans(int(tokens), self._ranks)[self.tp_rank]))
