"""The pass that replaces attention by an op that takes a token layout for its mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass, has_result_between
from lorapass.passes.analysis.attention_call import attention_call, is_torchs_attention
from lorapass.passes.analysis.attention_mask import terms_of
from lorapass.passes.analysis.kernel_operands import is_kernel_operand, relax_views
from lorapass.passes.ir.edit import call, cast, replace
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.target import Target
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.lower.token_layouts import TokenLayouts
from lorapass.passes.pattern import ANY, Match, capture, one_of, op
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.attention.flash import FlashAttention
from lorapass.runtime.ops.attention.lifted import ALL_SCORES, LiftedAttention
from lorapass.runtime.ops.attention.native import NativeAttention


@dataclass(frozen=True)
class LowerAttention:
    """Puts the native attention, or on a GPU flash attention, for torch's and the lifted one.

    Each mask becomes a `TokenLayout` once per run, and shared key heads are not repeated.
    """

    name = "lower-attention"

    def apply(self, program: Program) -> None:
        target = program.target
        if not target.has_cpu_kernels and not target.is_gpu:
            return
        layouts, is_changed = TokenLayouts(program), False
        for node in program.nodes:
            is_lifted = isinstance(node.target, LiftedAttention)
            if not is_lifted and (target.keeps_torchs_attention or not is_torchs_attention(node)):
                continue
            if (reason := _fallback_reason(node, target)) is None:
                _lower(node, layouts, target)
                is_changed = True
            elif is_lifted:
                program.skip("attention", self, f"{ALL_SCORES}: {reason}")
            else:
                instead = "with its mask" if target.is_gpu else "not the native one"
                program.skip("attention", self, f"torch's runs, {instead}: {reason}")
        if is_changed:
            layouts.erase_unread_masks()
            relax_views(program)


def _lower(node: fx.Node, layouts: TokenLayouts, target: Target) -> None:
    given = attention_call(node)
    query, key, value, mask = given.query, given.key, given.value, given.mask
    few_keys, few_values = _unrepeated(key, target), _unrepeated(value, target)
    terms = given.bias, given.sinks, given.kept, given.is_replaced
    has_result = has_result_between([query, mask, few_keys, few_values, *terms], node)
    if type_of(few_keys).shape[1] == type_of(few_values).shape[1] and not has_result:
        key, value = few_keys, few_values
    attention = (
        FlashAttention(given.is_causal, given.scoring)
        if target.is_gpu
        else NativeAttention(target.kernel, given.is_causal, target.compute_dtype, given.scoring)
    )
    layout = None if mask is None else layouts.of(node)
    arguments = (query, key, value, layout, given.scale, *(terms if any(terms) else ()))
    result = call(node, attention, arguments, type_of(node).but(dtype=type_of(value).dtype))
    replace(node, cast(node, result, type_of(node).dtype))


def _fallback_reason(node: fx.Node, target: Target) -> str | None:
    """Why it must stay as it is, if it must."""
    given = attention_call(node)
    query, key, value = inputs = given.query, given.key, given.value
    mask, is_causal, scoring = given.mask, given.is_causal, given.scoring
    if not all(is_kernel_operand(each, target) for each in (*inputs, node)):
        return "a tensor is neither fp32 nor bf16, or is changed in place"
    if any(type_of(each).ndim != 4 for each in inputs):
        return "its inputs are not [batch, heads, tokens, features]"
    if type_of(key).shape[1] != type_of(value).shape[1]:
        return "keys and values differ in their number of heads"
    if type_of(query).shape[1] != type_of(node).shape[1]:
        return "one query head is broadcast"
    if scoring.dropout != 0 and given.kept is None:
        return "it has dropout"
    if not isinstance(is_causal, bool) or (is_causal and mask is not None):
        return "it is causal besides its mask, or only at run time"
    if mask is not None and (type_of(mask).dtype != torch.bool or type_of(mask).mutated):
        return "its mask is added to the scores, or is changed in place"
    if target.is_gpu and (scoring.soft_cap or given.bias or given.sinks):
        return "torch's flash attention takes no soft cap, bias or sinks"
    if mask is not None and target.is_gpu and terms_of(mask) is None:
        return "its mask is not made of vectors and their comparisons"
    return None


def _unrepeated(node: fx.Node, target: Target) -> fx.Node:
    """The tensor whose heads `node` repeats, each several times in a row, or else `node`."""
    found = _REPEATED_HEADS.match(node)
    if found and is_kernel_operand(found.heads, target) and all(map(can_bypass, found.steps)):
        return found.heads
    return node


def _only_adds_dims(index: Any) -> bool:
    return isinstance(index, tuple) and all(each in (None, ..., slice(None)) for each in index)


def _repeats_in_a_row(match: Match) -> bool:
    """Whether a dim is added behind the heads, expanded, and merged with them."""
    if type_of(match.heads).ndim != 4 or type_of(match.expanded).ndim != 5:
        return False
    batch, heads, *rest = type_of(match.heads).shape
    repeats = type_of(match.expanded).shape[2]
    return [type_of(each).shape for each in (match.spaced, match.expanded, match.root)] == [
        (batch, heads, 1, *rest),
        (batch, heads, repeats, *rest),
        (batch, heads * repeats, *rest),
    ]


_HEADS = capture("heads", is_tensor)
_SPACED = op(Trait.RESHAPE, _HEADS, ...) | op("getitem", _HEADS, ANY.where(_only_adds_dims))
_EXPANDED = op("expand", _SPACED.named("spaced"), ...).named("expanded")
_REPEATED_HEADS = one_of(
    op(Trait.RESHAPE, _EXPANDED, ...).given(_repeats_in_a_row),
    op(
        "repeat_interleave",
        ...,
        x=_HEADS,
        repeats=ANY.where(lambda repeats: isinstance(repeats, int)),
        dim=one_of(1, -3),
    ),
)
