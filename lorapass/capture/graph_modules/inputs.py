"""The inputs that a graph was exported for: what a call must satisfy, and examples that do."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from lorapass.errors import DataError

_TORCHS_MESSAGE = "Guard failed: "
# The least dynamic sizes of a small example: that of the first dim, and that of any other.
_FEW_ROWS, _FEW_TOKENS = 3, 7


@dataclass(frozen=True)
class _RecordedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class RecordedInputs:
    """What is known of an exported graph's inputs.

    `conditions` are Python expressions in the arguments of `forward`. Each of the `calls` has the
    leaves of arguments with that `structure`: first a small call, then the one that was exported.
    That one gave so many arguments by position as `positional` says.
    """

    conditions: tuple[str, ...]
    structure: pytree.TreeSpec
    calls: tuple[tuple[Any, ...], ...]
    positional: int

    @classmethod
    def of(cls, module: Any, graph: fx.Graph) -> Self | None:
        """Those of an exported `module`, from its `graph`. None for any other module."""
        info, inputs = (
            getattr(graph._codegen, "pytree_info", None),
            graph.find_nodes(op="placeholder"),
        )
        if info is None or not inputs or not all("val" in node.meta for node in inputs):
            return None
        if [each.type for each in info.in_spec.children()] != [tuple, dict]:  # From `make_fx`.
            return None
        values = [node.meta["val"] for node in inputs]
        args, kwargs = pytree.tree_unflatten(values, info.in_spec)
        arguments = dict(zip(info.orig_args, (*args, *kwargs.values()), strict=True))
        ranges = getattr(module, "range_constraints", None) or {}
        conditions = (*_conditions(arguments, ranges), *_torchs_conditions(module))
        leaves, structure = pytree.tree_flatten(arguments)
        calls = (tuple(_recorded(v, sizes) for v in leaves) for sizes in (_small_sizes(leaves), {}))
        return cls(tuple(dict.fromkeys(conditions)), structure, tuple(calls), len(args))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def checker(self, signature: inspect.Signature) -> Callable[..., None]:
        """A function with that signature that refuses a call for which the graph does not hold."""
        checks = (f"    if not ({each}): _refuse({each!r})\n" for each in self.conditions)
        names: dict[str, Any] = {**SYMPY_INTERP, "math": math, "inf": math.inf, "_refuse": _refuse}
        exec(f"def forward{signature}:\n{''.join(checks)}    return\n", names)
        return names["forward"]

    def as_exported(self, example: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments as in the export, the only way that torch takes them."""
        names = self.structure.context
        args = tuple(example[name] for name in names[: self.positional])
        return args, {name: example[name] for name in names[self.positional :]}

    def examples(self) -> Iterator[dict[str, Any]]:
        """Keyword arguments to try, the smallest first."""

        def made_up(leaf: Any) -> Any:
            if not isinstance(leaf, _RecordedTensor):
                return leaf
            return torch.full(leaf.shape, int(not leaf.dtype.is_floating_point), dtype=leaf.dtype)

        for call in dict.fromkeys(self.calls):
            yield pytree.tree_unflatten(list(map(made_up, call)), self.structure)


def _refuse(condition: str) -> None:
    raise DataError(
        f"the graph was exported only for calls with {condition}: pass such a batch, or export "
        "the model again, with dynamic_shapes= for the sizes that change"
    )


def _conditions(arguments: Mapping[str, Any], ranges: Mapping[Any, Any]) -> Iterator[str]:
    """The lengths of containers, the values of constants, and the sizes of tensors."""
    first_of_size: dict[Any, str] = {}
    for name, value in (pair for item in arguments.items() for pair in _parts(*item)):
        if isinstance(value, list | tuple | dict):
            yield f"len({name}) == {len(value)}"
        elif value is None:
            yield f"{name} is None"
        elif isinstance(value, int | float | str):
            yield f"math.isnan({name})" if value != value else f"{name} == {value!r}"
        for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            text, expression = f"{name}.size()[{dim}]", _expression(size)
            if isinstance(expression, int):
                yield f"{text} == {expression}"
            elif (first := first_of_size.setdefault(expression, text)) != text:
                yield f"{text} == {first}"
            elif (bounds := ranges.get(expression)) is not None:
                # As in torch, a lower bound of 2 only says that the size is dynamic.
                yield from [f"{text} >= {bounds.lower}"] if bounds.lower > 2 else []
                yield from [f"{text} <= {bounds.upper}"] if bounds.upper.is_Integer else []


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value and all that it contains, each with the expression that reads it."""
    yield name, value
    children = pytree.tree_leaves_with_path(value, is_leaf=lambda each: each is not value)
    for path, child in children:
        if path:
            yield from _parts(name + pytree.keystr(path), child)


def _torchs_conditions(module: Any) -> Iterator[str]:
    """What the model's code assumed of sizes. torch keeps that only in a function's messages."""
    if (guards := module._modules.get("_guards_fn")) is None:
        return
    function = inspect.unwrap(guards.forward)
    while function.__closure__:  # A wrapper for Dynamo.
        (function,) = filter(
            inspect.isfunction, inspect.getclosurevars(function).nonlocals.values()
        )
    for constant in function.__code__.co_consts:
        if isinstance(constant, str) and constant.startswith(_TORCHS_MESSAGE):
            yield constant.removeprefix(_TORCHS_MESSAGE)


def _expression(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def _small_sizes(leaves: Sequence[Any]) -> dict[Any, int]:
    """Values for the dynamic sizes. They differ from the fixed ones, to be told from them."""
    shapes = [list(map(_expression, x.shape)) for x in reversed(leaves) if isinstance(x, Tensor)]
    fixed = {size for shape in shapes for size in shape if isinstance(size, int)}
    rows = next(size for size in itertools.count(_FEW_ROWS) if size not in fixed)
    tokens = next(size for size in itertools.count(_FEW_TOKENS) if size not in {*fixed, rows})
    return {
        size: tokens if dim else rows
        for shape in shapes
        for dim, size in enumerate(shape)
        if getattr(size, "is_symbol", False)
    }


def _recorded(value: Any, sizes: Mapping[Any, int]) -> Any:
    """A leaf as plain data. Dynamic sizes follow from `sizes`, or else are as exported."""
    if isinstance(value, Tensor):
        return _RecordedTensor(tuple(_recorded(each, sizes) for each in value.shape), value.dtype)
    if not isinstance(value, torch.SymInt):
        return value
    size = value.node.expr.subs(sizes)
    return int(size) if size.is_number else value.node.hint
