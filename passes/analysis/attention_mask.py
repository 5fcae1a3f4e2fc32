"""Take a boolean attention mask apart into vectors, so that no matrix has to be formed."""

from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.ir.ops import CASTS, op_name
from lorapass.passes.ir.values import is_tensor, type_of

_CONJUNCTIONS = ("and", "and_", "logical_and", "bitwise_and", "mul")
# Each relation, and the one that holds with its operands swapped.
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}
_HEADS, _QUERIES, _KEYS = -3, -2, -1


class MaskTerms(NamedTuple):
    """The nodes for `runtime.sequences.Terms`."""

    flags: list[fx.Node]
    comparisons: list[tuple[fx.Node, str, fx.Node]]


def terms_of(mask: fx.Node) -> MaskTerms | None:
    """None unless it is a conjunction of vectors, and of comparisons between two vectors."""
    terms = MaskTerms([], [])
    return terms if _collect(mask, terms) else None


def _collect(node: Any, terms: MaskTerms) -> bool:
    if not is_tensor(node) or type_of(node).dtype != torch.bool or type_of(node).mutated:
        return False
    if _only_repeats_its_input(node):
        return _collect(node.args[0], terms)
    if _is_vector(node, not_along=_QUERIES) or _is_vector(node, not_along=_KEYS):
        terms.flags.append(node)
        return True
    name = op_name(node)
    if len(node.args) != 2 or node.kwargs:
        return False
    if name in _CONJUNCTIONS:
        return all(_collect(operand, terms) for operand in node.args)
    if name in _SWAPPED:
        first, second = node.args
        for key, relation, query in ((first, name, second), (second, _SWAPPED[name], first)):
            if _is_vector(key, not_along=_QUERIES) and _is_vector(query, not_along=_KEYS):
                terms.comparisons.append((key, relation, query))
                return True
    return False


def _only_repeats_its_input(node: Any) -> bool:
    name = op_name(node)
    if not node.args or not is_tensor(node.args[0]) or type_of(node.args[0]).dtype != torch.bool:
        return False
    if name in CASTS | {"bool", "expand", "contiguous", "clone", "detach"}:
        return True
    if name != "getitem":
        return False
    indices = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    # New dimensions in front change nothing under broadcasting, and nor does a whole slice.
    shape, source = type_of(node).shape, type_of(node.args[0]).shape
    is_basic = all(each in (None, Ellipsis) or isinstance(each, slice) for each in indices)
    return is_basic and shape == (1,) * (len(shape) - len(source)) + source


def _is_vector(node: Any, not_along: int) -> bool:
    """Whether it holds integers, the same for all heads and along one more dimension."""
    if not is_tensor(node):
        return False
    tensor_type = type_of(node)
    shape = (1, 1, 1, *tensor_type.shape)
    is_integer = not tensor_type.dtype.is_floating_point and not tensor_type.mutated
    return is_integer and tensor_type.ndim <= 4 and shape[_HEADS] == 1 and shape[not_along] == 1
