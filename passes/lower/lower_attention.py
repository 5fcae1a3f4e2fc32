"""Put the native attention, or on a GPU one without a mask, in the place of torch's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import has_result_between
from lorapass.passes.analysis.attention_mask import terms_of
from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import RESHAPES, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.passes.target import has_gpu_forms, is_plain, operations_of, relax_views
from lorapass.runtime.core.op import Op
from lorapass.runtime.kernels import Operations
from lorapass.runtime.ops.attention.flash import FlashAttention, MaskLayout
from lorapass.runtime.ops.attention.native import Attention, KeyRanges


@dataclass(frozen=True)
class LowerAttention:
    """Each mask becomes ranges of keys once per run, and shared key heads are not repeated."""

    compute_dtype: torch.dtype
    name = "lower-attention"

    def apply(self, program: Program) -> None:
        operations = operations_of(program)
        if operations is None and not has_gpu_forms(program):
            return
        analysed: dict[fx.Node | None, fx.Node | None] = {None: None}
        for node in program.nodes:
            if op_name(node) != "attention" or isinstance(node.target, Op):
                continue
            mask, is_causal = argument(node, 3, "attn_mask"), argument(node, 5, "is_causal", False)
            reason = _fallback_reason(node)
            if not reason and mask not in analysed:
                analysed[mask] = _analysis(node, mask, operations)
            if not reason and mask is not None and analysed[mask] is None:
                reason = "its mask is not made of vectors and their comparisons"
            if reason:
                instead = "with its mask" if operations is None else "not the native one"
                program.skip("attention", self, f"torch's runs, {instead}: {reason}")
                continue
            query, key, value = _operands(node)
            few_keys, few_values = _unrepeated(key), _unrepeated(value)
            has_result = has_result_between([query, mask, few_keys, few_values], node)
            if type_of(few_keys).shape[1] == type_of(few_values).shape[1] and not has_result:
                key, value = few_keys, few_values
            op = (
                Attention(operations, is_causal, self.compute_dtype)
                if operations
                else FlashAttention(is_causal)
            )
            kept_mask, scale = mask if operations else None, argument(node, 6, "scale")
            arguments = (query, key, value, kept_mask, analysed[mask], scale)
            result = call(node, op, arguments, type_of(node).but(dtype=type_of(value).dtype))
            replace(node, cast(node, result, type_of(node).dtype))
        if any(isinstance(node.target, Attention | FlashAttention) for node in program.nodes):
            erase_unused(program)
            relax_views(program)


def _analysis(before: fx.Node, mask: fx.Node, operations: Operations | None) -> fx.Node | None:
    if operations is not None:
        return call(before, KeyRanges(operations), (mask,), None)
    if (terms := terms_of(mask)) is None:
        return None
    op = MaskLayout(tuple(relation for _, relation, _ in terms.comparisons))
    compared = [vector for key, _, query in terms.comparisons for vector in (key, query)]
    return call(before, op, (terms.flags, compared), None)


def _operands(node: fx.Node) -> list[fx.Node]:
    return [argument(node, index, name) for index, name in enumerate(("query", "key", "value"))]


def _fallback_reason(node: fx.Node) -> str | None:
    query, key, value = operands = _operands(node)
    mask, is_causal = argument(node, 3, "attn_mask"), argument(node, 5, "is_causal", False)
    if not all(map(is_plain, (*operands, node))):
        return "a tensor is neither fp32 nor bf16, or is changed in place"
    if any(type_of(operand).ndim != 4 for operand in operands):
        return "its inputs are not [batch, heads, tokens, features]"
    if type_of(key).shape[1] != type_of(value).shape[1]:
        return "keys and values differ in their number of heads"
    if type_of(query).shape[1] != type_of(node).shape[1]:
        return "one query head is broadcast"
    if argument(node, 4, "dropout_p", 0.0) != 0:
        return "it has dropout"
    if not isinstance(is_causal, bool) or (is_causal and mask is not None):
        return "it is causal besides its mask, or only at run time"
    if mask is not None and (type_of(mask).dtype != torch.bool or type_of(mask).mutated):
        return "its mask is added to the scores, or is changed in place"
    return None


def _unrepeated(node: Any) -> fx.Node:
    """The tensor whose heads `node` repeats, each several times in a row, or else `node`."""
    if op_name(node) == "repeat_interleave":
        is_even = isinstance(argument(node, 1, "repeats"), int)
        source = argument(node, 0, "input")
        return (
            source if is_even and argument(node, 2, "dim") in (1, -3) and is_plain(source) else node
        )
    if op_name(node) not in RESHAPES or op_name(expanded := node.args[0]) != "expand":
        return node
    spaced = expanded.args[0]
    if op_name(spaced) not in RESHAPES and not _only_adds_dimensions(spaced):
        return node
    source = spaced.args[0]
    if not is_plain(source) or type_of(source).ndim != 4 or type_of(expanded).ndim != 5:
        return node
    batch, heads, *rest = type_of(source).shape
    repeats = type_of(expanded).shape[2]
    shapes = [type_of(each).shape for each in (spaced, expanded, node)]
    repeating = [
        (batch, heads, 1, *rest),
        (batch, heads, repeats, *rest),
        (batch, heads * repeats, *rest),
    ]
    return source if shapes == repeating else node


def _only_adds_dimensions(node: Any) -> bool:
    if op_name(node) != "getitem" or not isinstance(node.args[1], tuple):
        return False
    return all(index in (None, Ellipsis, slice(None)) for index in node.args[1])
