"""Attributes set on the instances of a model's modules, so that they can be taken off again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(eq=False)
class Overrides:
    model: nn.Module
    # By a module's path and an attribute's name, what the instance had in its place.
    replaced: dict[tuple[str, str], Any] = field(default_factory=dict)

    def put(self, path: str, name: str, value: Any) -> None:
        instance = self._instance(path)
        self.replaced[path, name] = instance.get(name)
        instance[name] = value

    def remove_all(self) -> None:
        for path, name in self.replaced:
            self._restore(path, name)

    def original(self, path: str, name: str) -> Callable[..., Any]:
        """The method that the module would have without its override."""
        module = self.model.get_submodule(path)
        return self.replaced.get((path, name)) or getattr(type(module), name).__get__(module)

    @contextlib.contextmanager
    def hidden_in_submodules(self, kind: type) -> Iterator[None]:
        """Inside, only the model itself keeps its overrides of this `kind`."""
        hidden = {}
        for path, name in self.replaced:
            value = self._instance(path).get(name)
            if path and isinstance(value, kind):
                hidden[path, name] = value
                self._restore(path, name)
        try:
            yield
        finally:
            for (path, name), value in hidden.items():
                self._instance(path)[name] = value

    def _restore(self, path: str, name: str) -> None:
        instance = self._instance(path)
        instance.pop(name, None)
        if (previous := self.replaced[path, name]) is not None:
            instance[name] = previous

    def _instance(self, path: str) -> dict[str, Any]:
        return vars(self.model.get_submodule(path))
