"""Spell a DoRA linear as plain linears and a rescaling. `runtime/lowering/dora.py` says how."""

from dataclasses import dataclass

from torch import fx

from lorapass.passes.graph_builder import GraphBuilder
from lorapass.passes.ir.edit import call, erase_unused
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pattern import Match, capture, op
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.lowering.dora import lower_dora
from lorapass.runtime.ops.linear.lifted import lifted_linear
from lorapass.runtime.ops.linear.site import Operands, Site

_DORA_WEIGHT = op(Trait.WEIGHT, ..., rescale=capture("rescale", is_tensor)).named("weight")
_DORA_LINEAR = op(lifted_linear, ..., weight=_DORA_WEIGHT)


@dataclass(frozen=True)
class ExpandDora:
    """Expands each DoRA linear, so that later passes treat its parts as they would any model's."""

    name = "expand-dora"

    def apply(self, program: Program) -> None:
        apply_rules(program, [Rule(_DORA_LINEAR, _expand, hazard=None)], self)
        erase_unused(program)


def _expand(match: Match) -> fx.Node | None:
    node, linear, weight = match.root, operands(match.root), operands(match.weight)
    site, result = Site.decode(weight.site), type_of(node)
    if site.transposed != linear.transposed:
        return None

    def plain_linear(x: fx.Node, parts: Operands) -> fx.Node:
        arguments = (parts.weight, parts.a, parts.b, None, weight.site, weight.dtype, None)
        plain = call(node, match.weight.target, arguments, type_of(match.weight))
        is_trained = result.requires_grad and (parts.a is not None or type_of(x).requires_grad)
        product = (x, plain, None, linear.transposed, linear.dtype)
        return call(node, lifted_linear, product, result.but(requires_grad=is_trained))

    builder = GraphBuilder(node)
    parts = Operands(weight.stored, linear.bias, weight.a, weight.b, weight.salt)
    return builder.as_result(
        lower_dora(builder, site, linear.x, parts, match.rescale, plain_linear)
    )
