"""What a function's bytecode shows that it can reach."""

import dis
import functools
import itertools
import logging
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import NewGlobalVariable

CONSTANTS = (int, float, str, torch.dtype, torch.device, types.NoneType)
# Packages whose functions are taken to keep no state of the model's.
_LIBRARIES = frozenset({
    "torch", "transformers", "einops", "math", "itertools", "functools", "operator", "_operator",
    "typing", "contextlib", "warnings",
})  # fmt: skip


def is_self_contained(function: Any, effects: Any, seen: set[Any]) -> bool:
    """Whether a function and its helpers use no state outside their arguments.

    A trace holds back its writes to such state (`effects`), and a dry run would change it.
    """
    seen.add(function)
    code, scope = function.__code__, function.__globals__
    steps = list(_instructions(code))
    if any(step.opname in ("STORE_GLOBAL", "STORE_ATTR") for step in steps):
        return False
    names = [name for name in _dotted_globals(steps) if name[0] in scope]
    stored = (
        each
        for key, each in effects.store_attr_mutations.items()
        if isinstance(key, NewGlobalVariable)
    )
    if code.co_freevars or any(name[0] in each for each in stored for name in names):
        return False

    def is_stateless(value: Any, *attributes: str) -> bool:
        if value in effects and effects.is_modified(effects[value]):
            return False
        if type(value) in (tuple, frozenset):
            return all(map(is_stateless, value))
        is_function = isinstance(value, types.FunctionType)
        if _is_from_library(value) and not (is_function and value.__globals__ is scope):
            return True
        if attributes and (is_function or isinstance(value, type | types.ModuleType)):
            name, *rest = attributes
            return hasattr(value, name) and is_stateless(getattr(value, name), *rest)
        if is_function:
            return value in seen or is_self_contained(value, effects, seen)
        return isinstance(value, (*CONSTANTS, logging.Logger))

    return all(map(is_stateless, defaults_of(function))) and all(
        is_stateless(scope[name], *attributes) for name, *attributes in names
    )


def defaults_of(function: Any) -> tuple[Any, ...]:
    """The default values of a function's parameters."""
    return *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


def reads_self(code: types.CodeType) -> bool:
    """Whether a function uses its first argument. A method that does not is one of tensors."""
    if not code.co_argcount or (name := code.co_varnames[0]) in code.co_cellvars:
        return True
    steps = (step for step in dis.get_instructions(code) if "FAST" in step.opname)
    # One instruction may load two variables.
    return any(name in step.argrepr.split(", ") for step in steps)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _dotted_globals(steps: list[dis.Instruction]) -> Iterator[list[str]]:
    """Each global that is loaded, with the attributes that follow it: `["torch", "nn", "init"]`."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            following = itertools.takewhile(
                lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[index + 1 :]
            )
            yield [each.argval for each in (step, *following)]


def _is_from_library(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif callable(value) and not isinstance(value, torch.nn.Module | functools.partial):
        home = getattr(value, "__module__", None) or ""
    else:
        return False
    return home.partition(".")[0] in _LIBRARIES
