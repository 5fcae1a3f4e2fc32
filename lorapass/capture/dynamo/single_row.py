"""Let one trace serve a single row as well as many.

Dynamo takes a dynamic size to be at least 2, and traces again for 1. That is needless if nothing
in the trace would have come out otherwise for one row, which `RowProof` checks. A first batch of
one row is traced as if it had two, and by itself if the check fails.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SymNodeVariable
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.value_ranges import ValueRanges

from lorapass.capture.dynamo.opaque import is_opaque_call
from lorapass.capture.dynamo.patching import trying_on_fakes, wrapped
from lorapass.capture.dynamo.stamping.flatten import stamp

_SIZES = (torch.SymInt, torch.SymBool, torch.SymFloat)
_EVALUATORS = (__name__, wrapped.__module__, "torch.fx.experimental")
_SHAPE_MAKERS = ("torch._dynamo.utils", "torch._dynamo.variables.builder")


class RowsMatter(Exception):
    """A single row was traced as two, and that trace does not hold for it."""


class RowProof:
    """Watches one attempt at a trace. `as_two` traces inputs of one row as if they had two."""

    def __init__(self, as_two: bool) -> None:
        self._as_two = as_two
        self._rows: set[sympy.Symbol] = set()
        self._branches: list[tuple[Any, Any]] = []
        self._shape_env: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            wrapped(ShapeEnv, "_produce_dyn_sizes_from_int_tuple", self._make_sizes),
            wrapped(ShapeEnv, "evaluate_sym_node", self._evaluate),
            wrapped(symbolic_shapes, "_static_eval_sym_bool", self._evaluate_statically),
        ):
            yield

    def _make_sizes(
        self,
        original: Any,
        env: Any,
        shape: Any,
        source: Any,
        context: Any,
        hint_overrides: Any = None,
    ) -> Any:
        is_input = source.name.startswith(("L['args']", "L['kwargs']"))
        has_rows = is_input and len(shape) > 0 and context.dynamic_sizes[0] is DimDynamic.DYNAMIC
        if has_rows and self._as_two and shape[0] == 1:
            hint_overrides = {0: 2}
        sizes = original(env, shape, source, context, hint_overrides=hint_overrides)
        if has_rows and isinstance(sizes[0], sympy.Symbol):
            if env is not self._shape_env:
                self._shape_env, self._rows, self._branches = env, set(), []
            self._rows.add(sizes[0])
        return sizes

    def _evaluate(self, original: Any, env: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = original(env, size, *args, **kwargs)
        self._note(size.expr, outcome)
        return outcome

    def _evaluate_statically(self, original: Any, condition: Any) -> Any:
        if (outcome := original(condition)) is not None:
            self._note(condition.node.expr, outcome)
        return outcome

    def _note(self, expression: Any, outcome: Any) -> None:
        if self._rows.isdisjoint(expression.free_symbols) or not _is_asked_by_model():
            return
        tx = InstructionTranslator.current_tx().output.current_tx
        if not (outcome and _only_expands(tx, self._rows)):
            self._branches.append((expression, outcome))

    def conclude(self, output: Any, is_whole: bool) -> None:
        """At the end of Dynamo's `output`: allow one row if it is harmless."""
        env = output.shape_env
        if is_whole and env is self._shape_env and self._holds(output):
            for symbol in self._rows:
                env.var_to_range[symbol] = ValueRanges(1, env.var_to_range[symbol].upper)
        elif self._as_two:
            raise RowsMatter
        # An input that is read only now is not covered.
        self._as_two = False

    def _holds(self, output: Any) -> bool:
        env = self._shape_env
        if any(
            env.replace(symbol) not in self._rows or env.var_to_range[symbol].lower != 2
            for symbol in self._rows
        ):
            return False
        as_given = _OneRow(self._rows, env.backed_var_to_val)
        if self._as_two and not as_given.meets(env.guards):
            return False
        # With two rows `rows * tokens > 3` always holds, so it has no guard.
        least = {symbol: env.var_to_range[symbol].lower for symbol in env.backed_var_to_val}
        shortest = _OneRow(self._rows, least)
        parts = (part for part in output.nn_modules.values() if isinstance(part, fx.GraphModule))
        graphs = (output.graph, *(part.graph for part in parts))
        nodes = [node for graph in graphs for node in graph.nodes]
        try:
            cases = (as_given, shortest) if shortest.meets(env.guards) else (as_given,)
            return (
                all(
                    case.of(asked) == outcome for case in cases for asked, outcome in self._branches
                )
                and all(case.suits(node) for case in cases for node in nodes)
                and all(shortest.runs_as_traced(node) for node in nodes if is_opaque_call(node))
            )
        except Exception:
            return False


class _OneRow:
    """What a trace's sizes come to with one row, if its other symbols have these `values`."""

    def __init__(self, rows: set[sympy.Symbol], values: Mapping[Any, Any]) -> None:
        self._rows = rows
        self._one = dict.fromkeys(rows, sympy.S.One)
        self._values = {**values, **self._one}
        self._powers: dict[Any, int | None] = {}

    def of(self, expression: Any) -> Any:
        value = expression.xreplace(self._values)
        if isinstance(value, sympy.logic.boolalg.Boolean):
            return bool(value)
        return int(value) if value.is_integer else float(value)

    def meets(self, guards: Iterable[Any]) -> bool:
        try:
            return all(self.of(guard.expr) for guard in guards)
        except (ZeroDivisionError, TypeError):
            return False

    def suits(self, node: fx.Node) -> bool:
        """Whether the formula for a node's size or shape is right for one row too.

        It is, if rows only multiply sizes, and the op keeps them. Any other op is run to see.
        """
        if "_functorch" in str(getattr(node.target, "__module__", "")):
            return False  # Under vmap, shapes hide the rows, and to run this would enter a level.
        is_nested = isinstance(node.target, torch._ops.HigherOrderOperator)
        if not node.op.startswith("call") or node.target is stamp or is_nested:
            return True
        inputs = [each.meta.get("example_value") for each in node.all_input_nodes]
        result = node.meta.get("example_value")
        powers = [self._power(each) for each in tree_leaves(inputs)]
        if all(power == 0 for power in powers):
            return True
        is_known = None not in powers and isinstance(result, Tensor)
        if is_known and self._power(result) == max(powers) and "squeeze" not in _name(node):  # type: ignore[type-var]
            return True
        return self.runs_as_traced(node)

    def runs_as_traced(self, node: fx.Node) -> bool:
        """Whether a node's op, run on fake tensors, gives the shapes that the trace has for it."""
        result = node.meta.get("example_value")
        with trying_on_fakes():
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._concrete_value)
            if node.op == "call_method":
                actual = getattr(args[0], str(node.target))(*args[1:], **kwargs)
            else:
                actual = node.target(*args, **kwargs)  # type: ignore[operator]
        return result is None or self._outline(actual) == self._outline(result)

    def _power(self, value: Any) -> int | None:
        """How many of a value's sizes grow in step with the rows. None if one does otherwise."""
        sizes = value.shape if isinstance(value, Tensor) else (value,)
        powers = [self._power_of(s.node.expr) for s in sizes if isinstance(s, _SIZES)]
        return None if None in powers else sum(powers)  # type: ignore[arg-type]

    def _power_of(self, size: Any) -> int | None:
        if size not in self._powers:
            rows = size.free_symbols & self._rows
            is_multiple = (
                len(rows) == 1
                and isinstance(size, sympy.Expr)
                and sympy.expand(size.xreplace(self._one) * min(rows) - size) == 0
            )
            self._powers[size] = 1 if is_multiple else None if rows else 0
        return self._powers[size]

    def _concrete(self, value: Any) -> Any:
        return self.of(value.node.expr) if isinstance(value, _SIZES) else value

    def _concrete_value(self, node: fx.Node) -> Any:
        def make(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return self._concrete(value)
            shape = list(map(self._concrete, value.shape))
            return torch.empty(shape, dtype=value.dtype, device=value.device)

        example = node.meta["example_value"]
        return tuple(map(make, example)) if isinstance(example, tuple | list) else make(example)

    def _outline(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.shape
        if isinstance(value, Sequence) and not isinstance(value, str):
            return list(map(self._outline, value))
        return self._concrete(value)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removeprefix("unsqueeze")


def _is_asked_by_model() -> bool:
    """Whether Dynamo evaluates a size for the model's Python, rather than for an op's shape."""
    frame: Any = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")).startswith(
        _EVALUATORS
    ) or module == "torch":
        frame = frame.f_back
    return module.startswith("torch._dynamo") and module not in _SHAPE_MAKERS


def _only_expands(tx: Any, row_symbols: set[sympy.Symbol]) -> bool:
    """Whether this is the branch in `if rows != x.shape[0]: x = x.expand(rows, -1)`.

    With one row it is not taken, but to expand one row to one changes nothing.
    """
    jump = tx.current_instruction
    if "IF_FALSE" not in jump.opname or jump.target is None:
        return False
    body = tx.instructions[tx.indexof[jump] + 1 : tx.indexof[jump.target]]
    steps = [(each.opname, each.argval) for each in body if each.opname != "PRECALL"]
    if len(steps) < 5 or steps[1][1] != "expand" or steps[-2][0] != "CALL":
        return False
    (load, name), _, (load_rows, rows), *others, _, last = steps
    return (
        load == load_rows == "LOAD_FAST"
        and last == ("STORE_FAST", name)
        and all(step == ("LOAD_CONST", -1) for step in others)
        and _has_rank(tx.symbolic_locals[name], 1 + len(others))
        and isinstance(tx.symbolic_locals[rows], SymNodeVariable)
        and tx.symbolic_locals[rows].sym_num.node.expr in row_symbols
    )


def _has_rank(variable: Any, rank: int) -> bool:
    return variable.is_tensor() and variable.ndim == rank
