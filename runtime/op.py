"""The base of the ops that passes put into graphs."""

from typing import Any


class Op:
    """A frozen dataclass of constants that is called on tensors."""

    @property
    def __name__(self) -> str:
        """What generated code calls it: the class name in snake case."""
        letters = (f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)
        return "".join(letters).lstrip("_")

    def describe(self) -> str:
        """Its constants, in a few words."""
        return ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
