"""The ops that mix the tokens of a row in a way that the batch decides: attention and recurrences.

One that has a packing rule takes packed tokens. Around any other, they are unpacked and packed.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.dim_maps import op_behind
from lorapass.passes.ir.edit import insert
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.rules import typed_call
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tuple_item, type_of
from lorapass.passes.lower.token_layouts import TokenLayouts
from lorapass.passes.padding.axes import Axes, Reads, along
from lorapass.passes.padding.early import is_early
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.token_layout import layout_of_rows

_ATTENTION_DIMS = (0, 2)


class Mixing(NamedTuple):
    """How an op that mixes tokens reads them.

    `sizes` are the rows and the length of its layout. Without them, a token needs no other one of
    the `reads`, as in attention to an encoder.
    """

    reads: Reads
    takes_packed: bool
    sizes: Shape = ()


class Sequences:
    """Answers for the attentions and recurrences of one program."""

    def __init__(self, program: Program) -> None:
        self._sizes, self._layouts = Sizes(program), TokenLayouts(program)
        self._is_early = functools.cache(is_early)
        self._of_rows: dict[Any, fx.Node] = {}

    def mixing(self, node: Any, axes: Axes) -> Mixing | None:
        """How the op behind the tensor `node` gives only some tokens. None if it cannot."""
        op, item = op_behind(node), tuple_item(node)
        declared = op.target.packed_dims(typed_call(op)) if isinstance(op.target, Op) else None
        dims = declared["result"] if declared else _ATTENTION_DIMS
        if (item and item[1]) or (declared is None and not _has_heads(op)):
            return None
        sizes = tuple(type_of(node).shape[dim] for dim in dims)
        if axes != _axes_of(dims, sizes) or not self._sizes.can_build(sizes):
            return None
        if sizes[1] == 1:  # Packed tokens would lie along the rows.
            declared = None
        if has_trait(op, Trait.RECURRENT):
            reads = declared and _declared_reads(op, declared, sizes)
            return Mixing(reads, True, sizes) if reads and operands(op).layout is None else None
        query, key, value = operands(op).query, operands(op).key, operands(op).value
        has_all = {each: _sizes_of(each) == sizes for each in (query, key, value)}
        is_known = all(has_all.values()) and self._is_decided_by_the_batch(operands(op).mask)
        if is_known and declared and _has_terms(operands(op).mask):
            return Mixing(_declared_reads(op, declared, sizes), True, sizes)
        if type_of(node).mutated or not has_all[query]:
            return None
        if is_known:
            return Mixing(dict.fromkeys(has_all, axes), False, sizes)
        return None if query in (key, value) else Mixing({query: axes}, False)

    def layout_of(self, op: Any, sizes: Shape) -> fx.Node:
        """The node of an op's layout for the padded batch. Ask for the earliest op first."""
        mask = None if has_trait(op, Trait.RECURRENT) else operands(op).mask
        if mask is not None:
            return self._layouts.of(op) if is_tensor(mask) else mask
        if (key := (sizes, _is_causal(op))) not in self._of_rows:
            self._of_rows[key] = insert(op, layout_of_rows, self._sizes.build(sizes), key[1])
        return self._of_rows[key]

    def _is_decided_by_the_batch(self, mask: Any) -> bool:
        is_boolean = not is_tensor(mask) or type_of(mask).dtype == torch.bool
        return is_boolean and self._is_early(mask)


def give_layout(op: Any, layout: fx.Node) -> None:
    """Let an op that takes packed tokens read their `layout`."""
    if has_trait(op, Trait.RECURRENT):
        operands(op).layout = layout
        return
    operands(op).mask = layout
    if _is_causal(op):  # The layout says so now.
        op.target = dataclasses.replace(op.target, is_causal=False)


def _has_heads(op: Any) -> bool:
    """Whether it is an attention of `[rows, heads, length, features]`."""
    if not has_trait(op, Trait.ATTENTION) or not is_tensor(op):
        return False
    given = operands(op)
    return all(type_of(each).ndim == 4 for each in (op, given.query, given.key, given.value))


def _sizes_of(heads: fx.Node) -> Shape:
    return tuple(type_of(heads).shape[dim] for dim in _ATTENTION_DIMS)


def _axes_of(dims: tuple[int, int], sizes: Shape) -> Axes:
    return Axes(tuple(dim for dim, size in zip(dims, sizes, strict=True) if size != 1))


def _declared_reads(op: Any, declared: Any, sizes: Shape) -> Reads:
    reads: Reads = {}
    for name, dims in declared.items():
        if name != "result" and (operand := getattr(operands(op), name)) is not None:
            own = tuple(size for size in sizes if size != 1)
            reads |= along(operand, type_of(operand).shape, _axes_of(dims, sizes), own) or {}
    return reads


def _has_terms(mask: Any) -> bool:
    return mask is None or not (is_tensor(mask) or getattr(operands(mask), "matrix", None))


def _is_causal(op: Any) -> bool:
    if has_trait(op, Trait.RECURRENT):
        return True
    holder = op.target if isinstance(op.target, Op) else operands(op)
    return getattr(holder, "is_causal", False) is True
