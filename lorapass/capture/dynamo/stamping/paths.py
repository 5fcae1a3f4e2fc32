"""Where a traced value comes from, as Python expressions that can be moved to another module."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ConstDictKeySource, TypeDictSource
from torch._guards import ChainedSource, Source

# Steps such as `{0}._modules`. An absolute path begins with a variable, such as `L['self']`.
Path = tuple[str, ...]


class Paths:
    """The absolute path of each of Dynamo's sources."""

    def __init__(self) -> None:
        self._known: dict[Source, Path] = {}

    def of(self, source: Source) -> Path:
        if (path := self._known.get(source)) is None:
            path = self._known[source] = self._find(source)
        return path

    def _find(self, source: Source) -> Path:
        if not isinstance(source, ChainedSource):
            return (source.name,)
        step = source._name_template
        if isinstance(index := getattr(source, "index", None), ConstDictKeySource):
            # Dynamo's own spelling names the dict a second time, by its absolute path.
            step = f"list(dict.values({{0}}))[{index.index}]"
        elif isinstance(source, TypeDictSource):
            step = "{0}.__dict__"
        return self.of(source.base) + (() if step == "{0}" else (step,))


def is_within(path: Path, root: Path) -> bool:
    return path[: len(root)] == root


def expression(path: Path) -> str:
    """An absolute path as Python source."""
    return functools.reduce(lambda base, step: step.format(base), path)


def define(body: list[str], parameters: str, constants: dict[str, Any]) -> Callable[..., Any]:
    """A function from lines of Python that may use the helpers that Dynamo's sources name."""
    scope = {**_get_closure_vars(), **constants}
    source = "\n    ".join([f"def generated({parameters}):", *body])
    exec(compile(source, "<lorapass guard>", "exec"), scope)
    return scope.pop("generated")


@functools.lru_cache(maxsize=4096)
def follow(step: str) -> Callable[[Any], Any]:
    """The function that takes one step."""
    return define([f"return {step.format('value')}"], "value", {})
