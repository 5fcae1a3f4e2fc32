"""Lift every spelling of "input times weight" to one op."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass, is_returned
from lorapass.passes.canonicalize.weight_uses import find_matrix, torch_call
from lorapass.passes.graph_builder import GraphBuilder
from lorapass.passes.ir.edit import call, erase_unused
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pattern import Match, capture, only_user, op, switches_mode
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.lowering.spellings import LINEAR_PRODUCTS, add_bias, as_linear
from lorapass.runtime.ops.linear.lifted import lifted_linear


def _is_bias(node: Any) -> bool:
    return is_tensor(node) and type_of(node).is_parameter and not type_of(node).mutated


_PRODUCT = op(LINEAR_PRODUCTS, ...).where(is_tensor, lambda y: type_of(y).dtype != torch.float64)
_RESHAPED = op({"view", "reshape"}, capture("source"), ...)


@dataclass(frozen=True)
class LiftLinears:
    """`linear`, `addmm`, `matmul` and `einsum` on a weight become `lifted_linear`.

    It absorbs transposes and casts of the weight, a bias added apart, and flattening around it.
    """

    name = "lift-linears"

    def apply(self, program: Program) -> None:
        apply_rules(program, [Rule(_PRODUCT, _lift, hazard=None)], self)
        erase_unused(program)


def _lift(match: Match) -> fx.Node | None:
    node, builder = match.root, GraphBuilder(match.root)
    if (product := as_linear(builder, torch_call(node), find_matrix)) is None:
        return None
    x, use, bias, addend = product
    last = node
    if addend is None:
        if bias is None and (added := _bias_added_to(node)):
            bias, last = added.bias, added.root
        if flattened := _flattening_around(x, node, last):
            x, last = flattened
    result = type_of(last)
    lifted = call(node, lifted_linear, (x, use.weight, bias, use.transposed, result.dtype), result)
    if addend is not None:
        return builder.as_result(add_bias(builder, lifted, addend))
    last.replace_all_uses_with(lifted)
    return lifted


def _bias_added_to(product: fx.Node) -> Match | None:
    features = type_of(product).shape[-1:]
    bias = capture("bias", _is_bias, lambda bias: type_of(bias).shape == features)
    added = (bias + product).match(only_user(product))
    return added if added and not switches_mode(product, added.root) else None


def _flattening_around(x: Any, product: fx.Node, last: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If `x` only flattens what the reader of `last` restores: its source, and that reader."""
    flat, restored = _RESHAPED.match(x), _RESHAPED.match(only_user(last))
    if not flat or not restored or type_of(x).mutated or is_returned(x):
        return None
    if not can_bypass(x) or switches_mode(product, restored.root):
        return None
    before, after = type_of(flat.source), type_of(restored.root)
    same_dtype = before.dtype == type_of(x).dtype and after.dtype == type_of(product).dtype
    only_flattens = before.shape == (*after.shape[:-1], type_of(x).shape[-1])
    return (flat.source, restored.root) if same_dtype and only_flattens else None
