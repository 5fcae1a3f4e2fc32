"""Which dims an op carries from an operand to its result, without mixing or moving along them."""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import fx

from lorapass.passes.ir.dims import constant_dims, dims_worked_along, permutation_of, spelt_out
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, tuple_item, type_of
from lorapass.runtime.core.tensor_type import Dims, Shape, shard_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import CopyToRegion, GatherTokens, SplitTokens


class DimMap(Protocol):
    """Translates dims between a result and one operand. None for dims that do not get through."""

    def to_operand(self, dims: Dims) -> Dims | None: ...

    def to_result(self, dims: Dims) -> Dims | None: ...


def sources_of(node: Any) -> list[fx.Node]:
    """The tensors that a tensor is computed from. An item of a tuple has those of its tuple."""
    op = op_behind(node)
    if isinstance(op.target, CopyToRegion):
        return [operands(op).values[operands(node).index]]
    return list(filter(is_tensor, op.all_input_nodes))


def op_behind(node: Any) -> Any:
    """The op that computes a tensor: the node itself, or the tuple of which it is an item."""
    item = tuple_item(node) if node.target is operator.getitem else None
    return node if item is None else item[0]


def dim_map(node: fx.Node, operand: fx.Node) -> DimMap | None:
    """The map between the tensor `node` and one of `sources_of(node)`, if its op has one."""
    op, result, source = op_behind(node), type_of(node), type_of(operand)
    repeats_evenly = has_trait(op, Trait.REPEAT) and isinstance(operands(op).repeats, int)
    if has_trait(op, Trait.ALIGNED) or (repeats_evenly and source.ndim == result.ndim):
        return _aligned(result.shape, source.shape)
    if has_trait(op, Trait.ALIGNED_TOKENS):
        return _aligned(result.shape[:-1], source.shape[:-1])
    if has_trait(op, Trait.JOIN) and (new := constant_dims([operands(op).dim], result.ndim)):
        (along,) = new
        return _Paired({dim: dim - (dim > along) for dim in range(result.ndim) if dim != along})
    if op is not node or operand is not tensor_inputs(op)[0]:
        return None
    is_reshape = has_trait(op, Trait.RESHAPE) or op_name(op) in ("view_as", "reshape_as")
    if is_reshape and source.dtype == result.dtype:
        return _Regrouped(result.shape, source.shape)
    if has_trait(op, Trait.PERMUTE) and (order := permutation_of(op)) is not None:
        return _Paired(dict(enumerate(order)))
    if has_trait(op, Trait.ALONG_DIMS) and (mixed := dims_worked_along(op)) is not None:
        others = [dim for dim in range(source.ndim) if dim not in mixed]
        keeps_dims = source.ndim == result.ndim
        return _Paired({dim if keeps_dims else at: dim for at, dim in enumerate(others)})
    if has_trait(op, Trait.EMBEDDING):
        return _aligned(result.shape[:-1], source.shape) if operand is operands(op).ids else None
    if has_trait(op, Trait.INDEX):
        return _indexed(operands(op).index, result.shape, source.shape)
    if isinstance(op.target, SplitTokens | GatherTokens):
        shard, whole = (result, source) if isinstance(op.target, SplitTokens) else (source, result)
        is_all = shard.rows == shard_of(whole.rows)
        return _Redistributed(result.leading_dims, source.leading_dims) if is_all else None
    return None


class _Paired(NamedTuple):
    """Single dims that correspond: for those of the result that have one, the operand's."""

    origins: Mapping[int, int]

    def to_operand(self, dims: Dims) -> Dims | None:
        return _translated(dims, self.origins)

    def to_result(self, dims: Dims) -> Dims | None:
        return _translated(dims, {origin: dim for dim, origin in self.origins.items()})


class _Regrouped(NamedTuple):
    """The shapes of a reshape."""

    result: Shape
    operand: Shape

    def to_operand(self, dims: Dims) -> Dims | None:
        return _reshaped(dims, self.result, self.operand)

    def to_result(self, dims: Dims) -> Dims | None:
        return _reshaped(dims, self.operand, self.result)


class _Redistributed(NamedTuple):
    """The token dims on both sides of a collective, which correspond only all together."""

    result: Dims
    operand: Dims

    def to_operand(self, dims: Dims) -> Dims | None:
        return self.operand if dims == self.result else None

    def to_result(self, dims: Dims) -> Dims | None:
        return self.result if dims == self.operand else None


def _translated(dims: Dims, table: Mapping[int, int]) -> Dims | None:
    return tuple(table[dim] for dim in dims) if all(dim in table for dim in dims) else None


@functools.lru_cache(maxsize=2**10)
def _aligned(result: Shape, operand: Shape) -> _Paired:
    """Dims line up from the right, and correspond where their sizes are equal."""
    offset = len(result) - len(operand)
    dims = range(max(offset, 0), len(result))
    return _Paired({dim: dim - offset for dim in dims if operand[dim - offset] == result[dim]})


@functools.lru_cache(maxsize=2**10)
def _reshaped(dims: Dims, shape: Shape, other: Shape) -> Dims | None:
    """The dims of `other` that cover the same stretches of the flat index as these of `shape`."""
    edges, other_edges = ([1, *itertools.accumulate(each, operator.mul)] for each in (shape, other))
    stretches: list[list[Any]] = []
    for dim in dims:
        if stretches and stretches[-1][1] == edges[dim]:
            stretches[-1][1] = edges[dim + 1]
        else:
            stretches.append([edges[dim], edges[dim + 1]])
    if not all(edge in other_edges for stretch in stretches for edge in stretch):
        return None
    spans = (range(*map(other_edges.index, stretch)) for stretch in stretches)
    return tuple(dim for span in spans for dim in span if other[dim] != 1)


def _indexed(index: Any, result: Shape, operand: Shape) -> _Paired | None:
    """The dims that `operand[index]` takes whole."""
    origins: list[int | None] = []
    dim = 0
    entries = spelt_out(index, len(operand)) or ()
    if {int, list} <= set(map(type, entries)):  # Together they may move dims.
        return None
    for entry in entries:
        origins += [] if isinstance(entry, int) else [dim if isinstance(entry, slice) else None]
        dim += entry is not None
    if len(origins) != len(result):
        return None
    sliced = ((dim, origin) for dim, origin in enumerate(origins) if origin is not None)
    return _Paired({dim: origin for dim, origin in sliced if operand[origin] == result[dim]})
