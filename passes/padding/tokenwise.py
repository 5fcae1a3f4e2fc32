"""The ops that work token by token, and so run on packed tokens as they are."""

import functools
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import fx

from lorapass.passes.analysis.dim_maps import dim_map, op_behind, sources_of
from lorapass.passes.ir.dims import constant_dims
from lorapass.passes.ir.operands import listed_arguments, operands, signature_at, sites_of
from lorapass.passes.ir.ops import has_trait, op_name, traits_of
from lorapass.passes.ir.torch_ops import is_torch_name, torch_op
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, value_of
from lorapass.passes.padding.axes import Axes, Reads, along, broadcast, within_reshaped
from lorapass.runtime.core.op import declaration_of
from lorapass.runtime.core.tensor_type import Dims
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import (
    CopyToRegion,
    GatherTokens,
    ReduceFromRegion,
    SplitTokens,
)

# New tensors, for which another one only lends its dtype and device, or also its shape.
NEW = {"new_empty", "new_zeros", "new_ones", "new_full"}
ALIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_READ_A_TYPE = {*NEW, "new_tensor", "dtype", "device"}
RESHAPES_AS = {"view_as", "reshape_as"}
# Element-wise, though torch has no such tag on them.
_ELEMENTWISE = {"bool", "long", "int", "floordiv", "mod", "detach", "copy", "fill", "zero"}
_BY_INDEX = {"gather", "scatter", "scatter_add"}


def operands_for_type(op: Any) -> set[fx.Node]:
    """The operands of which an op reads only the dtype and the device."""
    if has_trait(op, Trait.CAST):
        return set(op.all_input_nodes[1:])
    return set(op.all_input_nodes[:1]) if op_name(op) in _READ_A_TYPE else set()


def salts_of(op: Any) -> list[fx.Node]:
    """The salts of the adapter dropout in an op."""
    if has_trait(op, Trait.LINEAR | Trait.FUSED_LOSS):
        return [parts.salt for _, parts in sites_of(op) if parts.salt is not None]
    return [operands(op).salt] if {"salt", "packing"} <= signature_at(op).keys() else []


def tokenwise_reads(node: fx.Node, axes: Axes) -> Reads | None:
    """What the tensor `node` reads to give only some tokens. None if it cannot."""
    op = op_behind(node)
    if not op.op.startswith("call") or "out" in op.kwargs:
        return None
    if salts_of(op) and axes != Axes(type_of(node).leading_dims):  # A mask numbers the rows.
        return None
    name, traits = op_name(op), traits_of(op)
    if Trait.LINEAR in traits:
        return _linear(op, node, axes)
    if Trait.COLLECTIVE in traits and Trait.ALIGNED_TOKENS not in traits:
        return _collective(op, axes)
    if isinstance(op.target, CopyToRegion):
        return dict.fromkeys(sources_of(node), axes)
    if name in NEW or name in ALIKE:
        return {}
    if op is node and (_is_elementwise(op) or Trait.EXPAND in traits or name == "expand_as"):
        is_first = Trait.CAST in traits or name == "expand_as"
        return _aligned(tensor_inputs(op)[: 1 if is_first else None], node, axes)
    if Trait.RANDOM in traits:
        return None
    if Trait.RESHAPE in traits or name in RESHAPES_AS:
        return _reshape(node, axes)
    if Trait.INDEX in traits and is_tensor(operands(op).index):
        return _lookup(operands(op).index, axes)
    if Trait.EMBEDDING in traits:
        counts_ids = getattr(operands(op), "scale_grad_by_freq", False)
        return None if counts_ids else _lookup(operands(op).ids, axes)
    if traits & (Trait.SLICE | Trait.SELECTS):
        return _along_one_dim(op, node, axes)
    if traits & (Trait.JOIN | Trait.REPEAT):
        return _mapped(tensor_inputs(op), node, axes)
    if traits & (Trait.PERMUTE | Trait.INDEX | Trait.ALONG_DIMS):
        return _mapped(tensor_inputs(op)[:1], node, axes)
    if Trait.ALIGNED_TOKENS in traits:
        return _declared(op, node, axes)
    if Trait.MATMUL in traits:
        return _product(op, axes)
    if name.removesuffix("_") in _BY_INDEX:
        return _by_index(op, axes)
    rule = {"pad": _pad, "repeat": _repeat, "one_hot": _one_hot}.get(name)
    return None if rule is None else rule(op, axes)


def _is_elementwise(op: Any) -> bool:
    if has_trait(op, Trait.DROPOUT):
        return getattr(operands(op), "training", True) is True
    if has_trait(op, Trait.ELEMENTWISE):
        return True
    is_torchs = declaration_of(op.target) is None and not has_trait(op, Trait.RANDOM)
    return is_torchs and _is_elementwise_name(op_name(op).removesuffix("_"))


@functools.cache
def _is_elementwise_name(name: str) -> bool:
    if name in _ELEMENTWISE or (
        is_torch_name(name) and Trait.ELEMENTWISE in torch_op(name).all_traits
    ):
        return True
    packet = getattr(torch.ops.aten, name or "?", None)
    usual = getattr(packet, "default", None) or getattr(packet, "Tensor", None)
    return usual is not None and torch.Tag.pointwise in usual.tags


def _aligned(sources: Iterable[fx.Node], node: fx.Node, axes: Axes) -> Reads | None:
    reads: Reads = {}
    for source in sources:
        if not is_tensor(source):
            return None
        if (found := broadcast(source, type_of(source).shape, type_of(node).shape, axes)) is None:
            return None
        reads |= found
    return reads


def _mapped(sources: Iterable[fx.Node], node: fx.Node, axes: Axes) -> Reads | None:
    reads = {}
    for source in sources:
        carried = dim_map(node, source) if is_tensor(source) else None
        if carried is None or (dims := carried.to_operand(axes.dims)) is None:
            return None
        reads[source] = axes._replace(dims=dims)
    return reads


def _declared(op: Any, node: fx.Node, axes: Axes) -> Reads | None:
    """An op that keeps the dims before the last. A size among its operands may be the length."""
    takes_a_size = any(isinstance(value_of(each), sympy.Expr) for each in op.all_input_nodes)
    if takes_a_size or (_has_last_dim(node, axes) and not has_trait(op, Trait.ALIGNED)):
        return None
    reads, sizes = _aligned(tensor_inputs(op), node, axes), _sizes(node, axes.dims)
    kept = (its.spread or _sizes(source, its.dims) for source, its in (reads or {}).items())
    return reads if reads and all(each == sizes for each in kept) else None


def _has_last_dim(node: fx.Node, axes: Axes) -> bool:
    return type_of(node).ndim - 1 in axes.dims


def _linear(op: Any, node: fx.Node, axes: Axes) -> Reads | None:
    x = operands(op).x
    if _has_last_dim(node, axes):
        return None
    if getattr(op.target, "splits_tokens", False):
        is_plain = axes == Axes(type_of(node).leading_dims)
        return {x: Axes(type_of(x).leading_dims)} if is_plain else None
    return {x: axes}


def _collective(op: Any, axes: Axes) -> Reads | None:
    if isinstance(op.target, ReduceFromRegion):
        return {operands(op).x: axes}
    if axes != Axes(type_of(op).leading_dims) or not isinstance(
        op.target, SplitTokens | GatherTokens
    ):
        return None
    x = operands(op).x
    if isinstance(op.target, GatherTokens):
        return {x: Axes(type_of(x).leading_dims)}
    whole = type_of(op).but(shape=(*map(value_of, operands(op).leading), type_of(op).shape[-1]))
    return broadcast(x, type_of(x).shape, whole.shape, Axes(whole.leading_dims))


def _reshape(node: fx.Node, axes: Axes) -> Reads | None:
    x = tensor_inputs(node)[0]
    if type_of(x).dtype != type_of(node).dtype:
        return None
    reads = _mapped([x], node, axes)
    if reads is not None and (axes.is_plain or (axes.order and len(reads[x].dims) == 1)):
        return reads
    found = None if axes.order else within_reshaped(axes, type_of(node).shape, type_of(x).shape)
    return None if found is None else {x: found}


def _lookup(index: fx.Node, axes: Axes) -> Reads | None:
    """`table[index]`, whose first dims are those of the index."""
    is_by_number = type_of(index).dtype in (torch.int64, torch.int32)
    return {index: axes} if is_by_number and max(axes.dims) < type_of(index).ndim else None


def _along_one_dim(op: Any, node: fx.Node, axes: Axes) -> Reads | None:
    """A slice or a selection, which may drop its `dim`."""
    (x, *others) = tensor_inputs(op)
    if others or (found := constant_dims([operands(op).dim], type_of(x).ndim)) is None:
        return None
    drops = type_of(node).ndim < type_of(x).ndim
    dims = tuple(dim + (drops and dim >= found[0]) for dim in axes.dims)
    return None if found[0] in dims else {x: axes._replace(dims=dims)}


def _product(op: Any, axes: Axes) -> Reads | None:
    """A matrix that all tokens share, or a batch with a product for each token."""
    x, other, ndim = operands(op).x, operands(op).other, type_of(op).ndim
    if op_name(op) not in ("linear", "matmul", "mm", "bmm") or _has_last_dim(op, axes):
        return None
    if any(type_of(bias).ndim > 1 for bias in set(tensor_inputs(op)) - {x, other}):
        return None
    if x is not other and type_of(other).ndim == 2 and type_of(x).ndim == ndim:
        return {x: axes}
    is_batch = max(axes.dims) < ndim - 2 and min(type_of(x).ndim, type_of(other).ndim) >= 2
    return _aligned([x, other], op, axes) if is_batch else None


def _by_index(op: Any, axes: Axes) -> Reads | None:
    """A gather or a scatter within each token."""
    dim = op.args[1] if len(op.args) > 1 else op.kwargs.get("dim")
    found = constant_dims([dim], type_of(op).ndim)
    sources = tensor_inputs(op)
    if found is None or found[0] in axes.dims:
        return None
    is_alike = len({_sizes(each, axes.dims) for each in (op, *sources)}) == 1
    return dict.fromkeys(sources, axes) if is_alike else None


def _sizes(node: fx.Node, dims: Dims) -> tuple[Any, ...]:
    return tuple(type_of(node).shape[dim] for dim in dims)


def _pad(op: Any, axes: Axes) -> Reads | None:
    widths = value_of(operands(op).pad)
    is_behind = max(axes.dims) < type_of(op).ndim - len(widths) // 2
    return {operands(op).x: axes} if is_behind else None


def _repeat(op: Any, axes: Axes) -> Reads | None:
    x, repeats = operands(op).x, listed_arguments(op)
    first, *others = (repeats[dim] for dim in axes.dims)
    if type(first) is not int or not first or axes.outer % first or any(n != 1 for n in others):
        return None
    if len(repeats) != type_of(x).ndim:
        return None
    axes = axes._replace(outer=axes.outer // first)
    return along(x, type_of(x).shape, axes, _sizes(x, axes.dims)) or None


def _one_hot(op: Any, axes: Axes) -> Reads | None:
    is_fixed = isinstance(type_of(op).shape[-1], int)
    return _lookup(op.args[0], axes) if is_fixed else None
