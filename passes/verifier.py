"""The verifier: what must hold after every pass."""

import itertools
import math
import operator
from typing import Any

import sympy
from torch import fx

from lorapass.errors import PassError
from lorapass.passes.analysis.aliasing import may_alias
from lorapass.passes.ir.infer_type import infer_type
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.printer import format_node
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.rules import declared_type
from lorapass.passes.ir.values import is_tensor, tuple_item, type_of, types_in, value_of
from lorapass.passes.tensor_parallel.layouts import LayoutError, check_layouts, may_be_parallel
from lorapass.runtime.core.rules import OperandError
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait

# A size that every likely length of a block or a window divides.
_DIVISIBLE_SIZE = math.factorial(32)


class Verifier:
    """Remembers what a program returns and trains, and holds each pass to it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._results = _result_types(program)
        self._trained = _trained_inputs(program)
        self._traced = set(program.graph.nodes)
        # Each node as it was at the last check. Passes replace these parts, and never change them.
        self._checked: dict[fx.Node, tuple[Any, ...]] = {}
        self._parallel: set[fx.Node] = set()
        self._autocasts: set[fx.Node] = set()

    def check(self, after: str) -> None:
        """Raise `PassError` if the pass named `after` has broken the program.

        A node that the pass inserted by FX's own methods gets its type here.
        """
        program, before = self._program, self._checked
        now = {node: _parts_of(node) for node in program.graph.nodes}
        changed = {n for n, parts in now.items() if not _is_same(parts, before.get(n))}
        kept = now.keys() - changed
        self._parallel = (self._parallel & kept).union(filter(may_be_parallel, changed))
        self._autocasts = (self._autocasts & kept).union(filter(_enters_autocast, changed))
        try:
            program.graph.lint()
        except RuntimeError as error:
            raise PassError(f"after {after}: {error}") from None
        self._check_types(changed.union(*(node.users for node in changed)), after)
        try:
            if self._parallel and not program.is_stage:
                check_layouts(program.graph)
        except LayoutError as error:
            raise PassError(f"after {after}: {error}\n  {format_node(error.node)}") from None
        if (results := _result_types(program)) != self._results:
            raise PassError(f"after {after}: the graph returns {results}, not {self._results}")
        if lost := self._trained - _trained_inputs(program):
            raise PassError(f"after {after}: {min(lost).name} no longer reaches any result")
        self._checked = now

    def _check_types(self, nodes: set[fx.Node], after: str) -> None:
        program = self._program
        # Under autocast, torch's ops give other dtypes than their operands'.
        checks_dtypes = not (program.target.autocast or self._autocasts)
        for node in filter(nodes.__contains__, program.graph.nodes):
            is_new = node.op not in ("placeholder", "output") and node not in self._traced
            try:
                if is_new and "value" not in node.meta:
                    node.meta["value"] = _type_among_readers(node)
                _check_type(node, checks_dtypes)
            except (OperandError, PassError) as error:
                raise PassError(f"after {after}: {error}\n  {format_node(node)}") from error


def _enters_autocast(node: fx.Node) -> bool:
    return op_name(node) == "_enter_autocast"


def _type_among_readers(node: fx.Node) -> Any:
    """The type of a node that has its readers already, which may write to it."""
    value = infer_type(node)
    views = (user for user in node.users if may_alias(user))
    is_written = any(
        has_trait(user, Trait.IN_PLACE) or any(each.mutated for each in types_in(user))
        for user in views
    )
    return value.but(mutated=True) if is_written and isinstance(value, TensorType) else value


def _parts_of(node: fx.Node) -> tuple[Any, ...]:
    return node.target, node.args, node.kwargs, node.meta.get("value")


def _is_same(parts: tuple[Any, ...], earlier: tuple[Any, ...] | None) -> bool:
    return earlier is not None and all(map(operator.is_, parts, earlier))


def _result_types(program: Program) -> list[Any]:
    results: list[fx.Node] = []
    fx.map_arg(program.output.args, results.append)
    return [(type_of(r).shape, type_of(r).dtype) if is_tensor(r) else None for r in results]


def _trained_inputs(program: Program) -> set[fx.Node]:
    """The inputs that require a gradient and that a result requiring one depends on."""
    reached = set(program.output.all_input_nodes)
    for node in reversed(program.nodes):
        if node in reached and _may_carry_gradient(value_of(node)):
            reached.update(node.all_input_nodes)
    return {
        node
        for node in reached
        if node.op == "placeholder" and is_tensor(node) and type_of(node).requires_grad
    }


def _may_carry_gradient(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_may_carry_gradient, value))
    return isinstance(value, TensorType) and value.requires_grad


def _check_type(node: fx.Node, checks_dtypes: bool) -> None:
    """Hold a node to its op's type rule, and an item to its tuple."""
    if (item := tuple_item(node)) is not None:
        expected, fault = value_of(item[0])[item[1]], "an item's type differs from its tuple's"
        fits = not isinstance(expected, TensorType) or _agree(value_of(node), expected, True)
    else:
        expected, fault = declared_type(node), "its type does not follow from its operands"
        fits = expected is NotImplemented or _agree(value_of(node), expected, checks_dtypes)
    if not fits:
        raise OperandError(f"{fault}: it should be {_spelt(expected)}")


def _agree(found: Any, expected: Any, checks_dtypes: bool) -> bool:
    """Whether the tensors in two values have the same shapes and dtypes."""
    if isinstance(expected, tuple):
        is_as_long = isinstance(found, tuple) and len(found) == len(expected)
        return is_as_long and all(map(_agree, found, expected, itertools.repeat(checks_dtypes)))
    if not isinstance(expected, TensorType):
        return not isinstance(found, TensorType)
    if not isinstance(found, TensorType) or found.ndim != expected.ndim:
        return False
    is_same_dtype = found.dtype == expected.dtype or not checks_dtypes
    return is_same_dtype and all(map(_may_be_equal, found.shape, expected.shape))


def _may_be_equal(size: Any, other: Any) -> bool:
    """Whether two sizes may be one. The trace's guards can tie sizes with different symbols."""
    if size == other:
        return True
    size, other = sympy.sympify(size), sympy.sympify(other)
    if size.free_symbols != other.free_symbols:
        return True
    # A guard may also say that a division leaves no rest.
    difference = (size - other).subs(dict.fromkeys(size.free_symbols, _DIVISIBLE_SIZE))
    return bool(difference == 0)


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelt, value))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, TensorType) else "no tensor"
