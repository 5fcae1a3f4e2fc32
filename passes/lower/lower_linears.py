"""Rewrite lifted linears into the quantized-base LoRA op."""

import functools
from dataclasses import dataclass

import torch
from torch import fx

from lorapass.passes.graph_builder import GraphBuilder
from lorapass.passes.ir.edit import erase_unused
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.passes.pattern import Match, capture, op
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.eager.bound_weight import lazy_weight
from lorapass.runtime.lowering.linears import lower_embedding, lower_experts, lower_linear
from lorapass.runtime.ops.linear.lifted import plain_site
from lorapass.runtime.ops.linear.lora_experts import Routing
from lorapass.runtime.ops.linear.site import Operands, Site

_LINEAR = op(Trait.LIFTED_LINEAR, ..., weight=capture("weight"))
_LOOKUP = op("embedding", ..., weight=op(Trait.WEIGHT, ...).named("weight"), max_norm=None)


@dataclass(frozen=True)
class LowerLinears:
    """Joins each weight with its matmul, so that the decoded matrix is never formed."""

    name = "lower-linears"

    def apply(self, program: Program) -> None:
        lower = functools.partial(_lower_linear, program.target.compute_dtype)
        rules = [Rule(_LINEAR, lower, hazard=None), Rule(_LOOKUP, _lower_lookup, hazard=None)]
        apply_rules(program, rules, self)
        erase_unused(program)
        for node in program.nodes:
            if has_trait(node, Trait.WEIGHT):
                node.target = lazy_weight
                # Past a graph break it may still meet its matmul. If not, it says so itself.
                if list(node.users) != [program.output]:
                    reason = "its weight is used outside its matmul, where it is decoded whole"
                    program.skip(program.name_of(operands(node).stored), self, reason)


def _lower_linear(compute_dtype: torch.dtype, match: Match) -> fx.Node | None:
    linear, builder = operands(match.root), GraphBuilder(match.root)
    if not has_trait(match.weight, Trait.WEIGHT):
        site = plain_site(type_of(match.weight).shape, linear.transposed)
        parts = Operands(match.weight)
    else:
        site, parts = _unpacked(match.weight)
        # Such a linear stays lifted, and its lazy weight computes it: DoRA that was not expanded,
        # or a product with the weight's transpose.
        if operands(match.weight).rescale is not None or site.transposed != linear.transposed:
            return None
    if has_trait(match.root, Trait.EXPERTS):
        routing = Routing(*linear.routing)
        y = lower_experts(builder, site, compute_dtype, linear.x, parts, linear.dtype, routing)
    else:
        parts = parts._replace(bias=linear.bias)
        y = lower_linear(builder, site, compute_dtype, linear.x, parts, linear.dtype)
    return builder.as_result(y)


def _lower_lookup(match: Match) -> fx.Node | None:
    builder, (site, parts) = GraphBuilder(match.root), _unpacked(match.weight)
    ids, dtype = operands(match.root).ids, operands(match.weight).dtype
    rows = lower_embedding(builder, site, ids, parts, dtype)
    return None if rows is None else builder.as_result(rows)


def _unpacked(bound_weight: fx.Node) -> tuple[Site, Operands]:
    weight = operands(bound_weight)
    return Site.decode(weight.site), Operands(weight.stored, None, weight.a, weight.b, weight.salt)
