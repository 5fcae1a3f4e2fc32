"""A node's arguments by name, however the call spelt them."""

from collections.abc import Sequence
from typing import Any

from torch import fx


def argument(node: fx.Node, index: int, name: str, default: Any = None) -> Any:
    """An argument, given by position or by name. A method's `self` has position 0."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def listed_arguments(node: fx.Node) -> list[Any]:
    """The sizes or dims of `x.view(a, b)`, `x.view((a, b))` and `torch.reshape(x, shape=...)`."""
    rest = [*node.args[1:], *node.kwargs.values()]
    return list(rest[0]) if len(rest) == 1 and isinstance(rest[0], Sequence) else rest
