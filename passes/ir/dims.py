"""The dims that an index, a reduction or a transposition names, each in one form."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import listed_arguments, operands, signature_at
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, value_of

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


def constant_dims(dims: Sequence[Any], ndim: int) -> list[int] | None:
    """The dims, counted from the front. None if the graph computes one, or the tensor has none."""
    return [dim % ndim for dim in dims] if ndim and all(type(d) is int for d in dims) else None


def dims_worked_along(node: fx.Node) -> set[int] | None:
    """The dims of its input that an `ALONG_DIMS` op combines. None for all, or if unknown."""
    ndim = type_of(tensor_inputs(node)[0]).ndim
    if "normalized_shape" in signature_at(node):
        shape = value_of(operands(node).normalized_shape)  # `x.shape[1:]` is a node.
        return set(range(ndim - len(shape), ndim)) if isinstance(shape, Sequence) else None
    dims = operands(node).dim
    dims = constant_dims(dims if isinstance(dims, Sequence) else [dims], ndim)
    return set(dims) if dims else None


def permutation_of(node: fx.Node) -> list[int] | None:
    """For each dim of a `PERMUTE`'s result, the dim of the input. None if that is unknown."""
    name, ndim = op_name(node), type_of(node).ndim
    if name == "permute":
        return constant_dims(listed_arguments(node), ndim)
    order = list(range(ndim))
    if name not in ("transpose", "mT"):
        return order[::-1]
    named = (-2, -1) if name == "mT" else (operands(node).dim0, operands(node).dim1)
    if (swapped := constant_dims(named, ndim)) is None:
        return None
    first, second = swapped
    order[first], order[second] = second, first
    return order
