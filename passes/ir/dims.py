"""The dims that an index, a reduction or a transposition names, each in one form."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import listed_arguments, operands, signature_at
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of

WHOLE_DIM = slice(None)


def spelt_out(index: Any, ndim: int) -> list[Any] | None:
    """One entry for each input dim and each new one. None if it indexes by a tensor."""
    entries = list(index) if isinstance(index, tuple) else [index]
    lists = [entry for entry in entries if isinstance(entry, list)]
    if len(lists) > 1 or not all(type(item) is int for entry in lists for item in entry):
        return None
    if any(is_tensor(entry) or isinstance(entry, bool | tuple) for entry in entries):
        return None
    rest = [WHOLE_DIM] * (ndim - sum(entry is not None and entry is not ... for entry in entries))
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *rest, *entries[at + 1 :]]


def dims_worked_along(node: fx.Node) -> set[int] | None:
    """The dims of its input that an `ALONG_DIMS` op combines. None for all, or if unknown."""
    ndim = type_of(tensor_inputs(node)[0]).ndim
    if "normalized_shape" in signature_at(node):
        shape = operands(node).normalized_shape
        return set(range(ndim - (len(shape) if isinstance(shape, Sequence) else 1), ndim))
    dims = operands(node).dim
    dims = dims if isinstance(dims, Sequence) else [dims]
    return {dim % ndim for dim in dims} if dims and all(type(d) is int for d in dims) else None


def permutation_of(node: fx.Node) -> list[int]:
    """For each dim of a `PERMUTE`'s result, the dim of the input."""
    name, order = op_name(node), list(range(type_of(node).ndim))
    if name == "permute":
        return [order[dim] for dim in listed_arguments(node)]
    if name == "transpose":
        first, second = operands(node).dim0, operands(node).dim1
    elif name == "mT":
        first, second = -2, -1
    else:
        return order[::-1]
    order[first], order[second] = order[second], order[first]
    return order
