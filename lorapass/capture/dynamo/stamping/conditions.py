"""What a module must be like to get a template's nodes: all that the template's trace read."""

import collections
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch._guards import Guard

from lorapass.capture.dynamo.stamping.paths import Path, define, expression, follow, is_within

_SCALARS = (int, bool, str, bytes, type(None))
_CONTAINERS = (list, tuple, set, frozenset, dict)
_SINGLETONS = (
    type, types.ModuleType, torch.dtype, types.CodeType, types.MethodDescriptorType,
    types.WrapperDescriptorType,
)  # fmt: skip
# Each lookup makes a new one, and Dynamo guards only the object that it is bound to.
_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)

_SAME_OBJECT = "id({0}) == {1}"
_SAME_TYPE = "type({0}) is {1}"
_SAME_TEXT = "repr({0}) == {1}"
_SAME_KEYS = "list({0}) == {1}"
_NO_ATTRIBUTE = "{1} not in {0}.__dict__"
_SAME_TENSOR = "({0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.requires_grad) == {1}"

# Dynamo's guards, by what they ask beyond the checks that every value gets.
_IMPLIED = frozenset({
    "TYPE_MATCH", "SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT", "TENSOR_MATCH", "BOOL_MATCH",
    "NONE_MATCH", "NOT_NONE_MATCH", "CLOSURE_MATCH", "DUPLICATE_INPUT",
})  # fmt: skip
_IDENTITY = frozenset({
    "ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "NN_MODULE",
})  # fmt: skip
_EQUALITY = frozenset({"CONSTANT_MATCH", "EQUALS_MATCH"})
_KEYS = frozenset({"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"})
_MEMBERSHIP = frozenset({"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"})


class NoTemplate(Exception):
    """A call did something that a copy of its nodes might not do for another module."""


class Check(NamedTuple):
    """`test` is an expression of the value at `path`, `{0}`, and of `expected`, `{1}`."""

    path: Path
    test: str
    expected: Any = None


class Question(NamedTuple):
    """What a trace found out about the value at `path`, for which Dynamo adds no guard.

    That is which object it is, which attributes it has, or whether it has the attribute `name`.
    """

    path: Path
    about: Literal["identity", "attributes"]
    name: str | None = None

    def checks(self, value: Any) -> Iterator[Check]:
        if self.about == "identity":
            if not _is_literal(value) or isinstance(value, list | set):
                yield Check(self.path, _SAME_OBJECT, id(value))
        elif self.name is None:
            yield Check(self.path, "list({0}.__dict__) == {1}", list(vars(value)))
        else:
            test = "{1} in {0}.__dict__" if self.name in vars(value) else _NO_ATTRIBUTE
            yield Check(self.path, test, self.name)


@dataclass
class Conditions:
    """Checks of the values below a module, and pairs of paths that lead to one object.

    All paths are absolute.
    """

    checks: list[Check] = field(default_factory=list)
    aliases: list[tuple[Path, Path]] = field(default_factory=list)

    def add_moved(self, other: "Conditions", old_root: Path, new_root: Path) -> None:
        def move(path: Path) -> Path:
            return new_root + path[len(old_root) :] if is_within(path, old_root) else path

        self.checks += (check._replace(path=move(check.path)) for check in other.checks)
        self.aliases += ((move(first), move(second)) for first, second in other.aliases)


class Reads:
    """The values that a trace read below the module at `root`."""

    def __init__(self, root: Path, module: nn.Module) -> None:
        self.root = root
        self.values: dict[Path, Any] = {root: module}

    def add(self, path: Path) -> Any:
        if path not in self.values:
            base = self.add(path[:-1])
            try:
                self.values[path] = follow(path[-1])(base)
            except Exception as error:
                raise NoTemplate(f"{expression(path)} exists only in the trace") from error
        return self.values[path]

    def checks(
        self,
        guards: Iterable[tuple[Path, list[Guard]]],
        ordered: Collection[Path],
        in_graph: Collection[int],
        questions: Iterable[Question],
    ) -> Iterator[Check]:
        """Dynamo's `guards`, and for every value read its type and what else defines it.

        `ordered` are the dicts whose order mattered, `in_graph` the ids of objects in the nodes.
        `questions` are those that the call asked.
        """
        by_path: dict[Path, list[Check]] = collections.defaultdict(list)
        for path, found in guards:
            value = self.add(path)
            by_path[path] += (check for each in found for check in _guard_checks(path, each, value))
        for question in questions:
            if is_within(question.path, self.root):
                by_path[question.path] += question.checks(self.add(question.path))
        for path, value in list(self.values.items()):
            by_path[path][:0] = _value_checks(path, value)
            if id(value) in in_graph and not _is_literal(value):
                by_path[path].append(Check(path, _SAME_OBJECT, id(value)))
            if path in ordered and len(value) > 1:
                by_path[path].append(Check(path, _SAME_KEYS, list(value)))
            if isinstance(value, types.FunctionType):
                for check in self._closure_checks(path, value):
                    by_path[check.path].append(check)
        # Below an object that both modules share, the template's own guards are enough.
        shared: set[Path] = set()
        for path in sorted(by_path):
            if path[:-1] in shared:
                shared.add(path)
                continue
            if any(check.test == _SAME_OBJECT for check in by_path[path]):
                shared.add(path)
            yield from by_path[path]

    def _closure_checks(self, path: Path, function: types.FunctionType) -> Iterator[Check]:
        """Dynamo may have read a cell by way of another function that shares it."""
        for index in range(len(function.__closure__ or ())):
            cell = (*path, "{0}.__closure__", f"{{0}}[{index}]", "{0}.cell_contents")
            if cell not in self.values:
                value = self.add(cell)
                if _is_literal(value):
                    yield Check(cell, _SAME_TEXT, repr(value))
                elif isinstance(value, types.FunctionType):
                    yield from _value_checks(cell, value)
                    if len(cell) < len(self.root) + 32:
                        yield from self._closure_checks(cell, value)
                else:
                    yield Check(cell, _SAME_OBJECT, id(value))


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, torch.Size):
        return all(map(_is_literal, value))
    return type(value) in (*_SCALARS, float, complex, range, torch.device)


def _value_checks(path: Path, value: Any) -> Iterator[Check]:
    kind = type(value)
    if value is None or kind is bool:
        yield Check(path, "{0} is {1}", value)
    elif isinstance(value, _SINGLETONS):
        yield Check(path, _SAME_OBJECT, id(value))
    elif kind in _SCALARS:
        yield Check(path, f"type({{0}}) is {kind.__name__} and {{0}} == {{1}}", value)
    elif kind is float:
        yield Check(path, _SAME_TEXT, repr(value))
    elif isinstance(value, dict) and not value:
        yield Check(path, "not {0}")
    else:
        yield Check(path, _SAME_TYPE, kind)
        if isinstance(value, Tensor):
            if kind not in (Tensor, nn.Parameter) or value.layout != torch.strided:
                raise NoTemplate(f"{expression(path)} is no plain tensor")
            facts = (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            yield Check(path, _SAME_TENSOR, facts)
        elif isinstance(value, types.FunctionType):
            identities = (value.__code__, id(value.__globals__))
            yield Check(path, "({0}.__code__, id({0}.__globals__)) == {1}", identities)
        elif isinstance(value, _BUILTIN_METHODS):
            yield Check(path, "{0}.__name__ == {1}", value.__name__)
        elif isinstance(value, _CONTAINERS) and path[-1] != "{0}.__dict__":
            yield Check(path, "len({0}) == {1}", len(value))


def _guard_checks(path: Path, guard: Guard, value: Any) -> Iterator[Check]:
    name = guard.create_fn_name()
    options = getattr(guard.create_fn, "keywords", {})
    if name in _IMPLIED:
        if name == "CLOSURE_MATCH" and not isinstance(value, types.FunctionType):
            yield Check(path, _SAME_OBJECT, id(value))
    elif name in _EQUALITY and _is_literal(value):
        if type(value) not in (*_SCALARS, float):
            yield Check(path, _SAME_TEXT, repr(value))
    elif name in _IDENTITY or name in _EQUALITY:
        yield Check(path, _SAME_OBJECT, id(value))
    elif name in _KEYS:
        yield Check(path, _SAME_KEYS, list(value))
    elif name in _MEMBERSHIP:
        test = "{1} in {0}" if options["key"] in value else "{1} not in {0}"
        yield Check(path, test, options["key"])
    elif name == "NOT_PRESENT_IN_GENERIC_DICT":
        yield Check(path, _NO_ATTRIBUTE, options["attr"])
    elif name == "HASATTR":
        test = "hasattr({0}, {1})" if hasattr(value, options["attr"]) else "not hasattr({0}, {1})"
        yield Check(path, test, options["attr"])
    else:
        raise NoTemplate(f"{expression(path)} has a guard of the kind {name}")


class Script:
    """The lines of a generated function, which takes each step of a path only once."""

    def __init__(self, root: Path | None) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.variables: dict[Path, str] = {} if root is None else {root: "module"}

    def load(self, path: Path) -> str:
        if path not in self.variables:
            value = path[-1].format(self.load(path[:-1])) if len(path) > 1 else path[0]
            self.variables[path] = f"v{len(self.variables)}"
            self.lines.append(f"{self.variables[path]} = {value}")
        return self.variables[path]

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def require_aliases(self, aliases: Iterable[tuple[Path, Path]]) -> None:
        for first, second in dict.fromkeys(aliases):
            self.require(f"{self.load(first)} is {self.load(second)}")


def matcher(conditions: Conditions, root: Path) -> Callable[[nn.Module, Any, Any], bool]:
    """A function that tells whether a module can stand at `root`, given the frame's variables.

    It runs for each stamp at each call, so it is generated as straight-line code. It may raise
    where a module lacks an attribute.
    """
    script = Script(root)
    seen = set()
    for path, test, expected in conditions.checks:
        key = (path, test, expected if isinstance(expected, Hashable) else None)
        if key not in seen:
            seen.add(key)
            script.require(test.format(script.load(path), script.constant(expected)))
    script.require_aliases(conditions.aliases)
    return define([*script.lines, "return True"], "module, L, G", script.constants)


def getter(paths: Iterable[Path], root: Path) -> Callable[[nn.Module], list[Any]]:
    """A function that gives the values at `paths` below `root`, from any module like it."""
    script = Script(root)
    results = ", ".join(map(script.load, paths))
    return define([*script.lines, f"return [{results}]"], "module", {})
