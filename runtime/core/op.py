"""The base of the ops that passes put into graphs."""

import functools
import re
from typing import Any


class Op:
    """A frozen dataclass of constants that is called on tensors."""

    @property
    def __name__(self) -> str:
        """What generated code calls it: the class name in snake case."""
        return _snake_case(type(self).__qualname__)

    def describe(self) -> str:
        """Its constants, in a few words."""
        return ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
