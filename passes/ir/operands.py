"""A node's arguments by name, however the call spelt them."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import op_of
from lorapass.runtime.core.op import Operand, Signature, signature_of
from lorapass.runtime.ops.linear.site import Site


class NamedOperands:
    """A view of a node's arguments, to read and to assign by name. `operands` makes one."""

    _node: fx.Node
    _signature: Signature

    def __init__(self, node: fx.Node, signature: Signature) -> None:
        vars(self).update(_node=node, _signature=signature)

    def __getattr__(self, name: str) -> Any:
        return read_operand(self._node, self._find(name))

    def __setattr__(self, name: str, value: Any) -> None:
        node, (position, keywords, _, is_variadic) = self._node, self._find(name)
        given = next((each for each in keywords if each in node.kwargs), None)
        if position is None or position > len(node.args) or given:
            node.update_kwarg(given or keywords[0], value)
        elif is_variadic:
            node.args = (*node.args[:position], *value)
        else:
            node.args = (*node.args[:position], value, *node.args[position + 1 :])

    def _find(self, name: str) -> Operand:
        if name not in self._signature:
            raise AttributeError(f"{self._node} has {', '.join(self._signature)}, and no {name}")
        return self._signature[name]


def operands(node: Any) -> NamedOperands:
    """A node's operands by name, whether the call gives them by position, by keyword or not at all.

    The names are the parameters of an op's `__call__`, and for torch's ops those of `torch_ops`.

    Example:
        if has_trait(node, Trait.ATTENTION) and operands(node).mask is old:
            operands(node).mask = new
    """
    return NamedOperands(node, signature_at(node))


def signature_at(node: fx.Node) -> Signature:
    """The operands of the op or the Python function that a node calls."""
    if (op := op_of(node)) is not None:
        return op.signature
    return signature_of(node.target) if inspect.isfunction(node.target) else {}


def read_operand(node: fx.Node, operand: Operand) -> Any:
    """What a node gives for this operand of its signature."""
    position, keywords, default, is_variadic = operand
    if is_variadic:
        return node.args[position:]
    if position is not None and position < len(node.args):
        return node.args[position]
    return next((node.kwargs[each] for each in keywords if each in node.kwargs), default)


def sites_of(node: Any) -> list[tuple[Site, Any]]:
    """Each site of a `LINEAR` or a `FUSED_LOSS`, with its `Operands`, which are nodes."""
    return node.target.sites_with_operands(operands(node))


def listed_arguments(node: fx.Node) -> list[Any]:
    """The sizes or dims of `x.view(a, b)`, `x.view((a, b))` and `torch.reshape(x, shape=...)`."""
    rest = [*node.args[1:], *node.kwargs.values()]
    return list(rest[0]) if len(rest) == 1 and isinstance(rest[0], Sequence) else rest
