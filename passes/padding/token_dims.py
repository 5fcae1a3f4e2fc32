"""Where the tokens of an op's result are in its inputs, if it works on each token by itself."""

import functools
import itertools
import math
import operator
from typing import Any

from torch import fx

from lorapass.passes.ir.indexing import spelt_out
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import ALONG_DIMS, PERMUTES, RESHAPES, op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.passes.tensor_parallel.propagation.rules import (
    ELEMENTWISE,
    dims_worked_along,
    permutation_of,
)
from lorapass.runtime.core.tensor_type import Shape, TensorType, shard_of

# The dims whose indices, in this order, number the tokens. Those of size 1 are left out.
Dims = tuple[int, ...]

# A dim that has the same size in an input and in the result passes through these unchanged.
_ALIGNED = ELEMENTWISE | {
    *("expand", "cat", "narrow", "split", "chunk", "take_shard", "copy_to_region"),
    *("gated_activation", "adapter_dropout"),
}
_ALONG_FEATURES = {"frozen_rms_norm", "rotary", "gather_features"}


def leading_dims(tensor_type: TensorType) -> Dims:
    return tuple(dim for dim, size in enumerate(tensor_type.shape[:-1]) if size != 1)


def token_count(tensor_type: TensorType) -> Any:
    return math.prod(tensor_type.shape[:-1])


def dims_in_source(node: Any, result: TensorType, dims: Dims, source: fx.Node) -> Dims | None:
    """None unless each token of the `result` depends on the same token of `source` alone."""
    if not is_tensor(source):
        return None
    name, tensor_type = op_name(node), type_of(source)
    is_first = source is tensor_inputs(node)[0]
    repeats_evenly = name == "repeat_interleave" and isinstance(argument(node, 1, "repeats"), int)
    if name in _ALIGNED or (repeats_evenly and tensor_type.ndim == result.ndim):
        return _aligned(result.shape, dims, tensor_type.shape)
    if name in _ALONG_FEATURES and result.ndim - 1 not in dims:
        return _aligned(result.shape, dims, tensor_type.shape)
    if name == "stack":
        along = argument(node, 1, "dim", 0) % result.ndim
        return None if along in dims else tuple(dim - (dim > along) for dim in dims)
    if not is_first:
        return None
    if name in RESHAPES | {"view_as", "reshape_as"} and tensor_type.dtype == result.dtype:
        return _reshaped(result.shape, dims, tensor_type.shape)
    if name in PERMUTES:
        return tuple(permutation_of(node)[dim] for dim in dims)
    if name in ALONG_DIMS and (mixed := dims_worked_along(node)) is not None:
        others = [dim for dim in range(tensor_type.ndim) if dim not in mixed]
        found = dims if tensor_type.ndim == result.ndim else tuple(others[dim] for dim in dims)
        return None if mixed.intersection(found) else found
    if name == "getitem":
        return _indexed(node, result.shape, dims, tensor_type.shape)
    if name in ("split_tokens", "gather_tokens") and dims == leading_dims(result):
        shard, whole = (result, tensor_type) if name == "split_tokens" else (tensor_type, result)
        return (
            leading_dims(tensor_type)
            if token_count(shard) == shard_of(token_count(whole))
            else None
        )
    return None


def _aligned(result: Shape, dims: Dims, source: Shape) -> Dims | None:
    offset = len(result) - len(source)
    if all(dim >= offset and source[dim - offset] == result[dim] for dim in dims):
        return tuple(dim - offset for dim in dims)
    return None


@functools.cache
def _reshaped(result: Shape, dims: Dims, source: Shape) -> Dims | None:
    """Neighbouring dims are a stretch of the flat index, which some dims of `source` must match."""
    edges, source_edges = (
        [1, *itertools.accumulate(shape, operator.mul)] for shape in (result, source)
    )
    stretches: list[list[Any]] = []
    for dim in dims:
        if stretches and stretches[-1][1] == edges[dim]:
            stretches[-1][1] = edges[dim + 1]
        else:
            stretches.append([edges[dim], edges[dim + 1]])
    if not all(edge in source_edges for stretch in stretches for edge in stretch):
        return None
    spans = (range(*map(source_edges.index, stretch)) for stretch in stretches)
    return tuple(dim for span in spans for dim in span if source[dim] != 1)


def _indexed(node: Any, result: Shape, dims: Dims, source: Shape) -> Dims | None:
    origins: list[int | None] = []
    dim = 0
    entries = spelt_out(node.args[1], len(source)) or ()
    if {int, list} <= set(map(type, entries)):  # Together they may move dims.
        return None
    for entry in entries:
        origins += [] if isinstance(entry, int) else [dim if isinstance(entry, slice) else None]
        dim += entry is not None
    if len(origins) != len(result):
        return None
    found = tuple(o for d in dims if (o := origins[d]) is not None and source[o] == result[d])
    return found if len(found) == len(dims) else None
