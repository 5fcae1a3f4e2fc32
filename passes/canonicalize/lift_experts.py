"""Lift every spelling of "rows times their expert's weight" to one op."""

from dataclasses import dataclass

from torch import fx

from lorapass.passes.canonicalize.weight_uses import find_stack, torch_call
from lorapass.passes.graph_builder import GraphBuilder
from lorapass.passes.ir.edit import call, erase_unused
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pattern import Match, op
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.tensor_type import FLOAT_DTYPES
from lorapass.runtime.lowering.spellings import EXPERT_PRODUCTS, ExpertProducts, WeightUse
from lorapass.runtime.ops.linear.lifted import lifted_expert_linear
from lorapass.runtime.ops.linear.lora_experts import Routing

_PRODUCT = op(EXPERT_PRODUCTS, ...).where(is_tensor, lambda y: type_of(y).dtype in FLOAT_DTYPES)


@dataclass(frozen=True)
class LiftExperts:
    """A product with a 3-D weight, or with some of its matrices, becomes `lifted_expert_linear`.

    That is `grouped_mm`, `bmm`, `matmul`, `einsum` or `linear`. It absorbs transposes, casts and
    indexing of the weight.
    """

    name = "lift-experts"

    def apply(self, program: Program) -> None:
        apply_rules(program, [Rule(_PRODUCT, _lift, hazard=None)], self)
        erase_unused(program)


def _lift(match: Match) -> fx.Node | None:
    node, builder = match.root, GraphBuilder(match.root)

    def multiply(x: fx.Node, use: WeightUse, routing: Routing) -> fx.Node:
        outputs = type_of(use.weight).shape[2 if use.transposed else 1]
        result = type_of(node).but(shape=(*type_of(x).shape[:-1], outputs))
        arguments = (x, use.weight, tuple(routing), use.transposed, result.dtype)
        return call(node, lifted_expert_linear, arguments, result)

    lifted = ExpertProducts(builder, find_stack, multiply).lower(torch_call(node))
    return None if lifted is None else builder.as_result(lifted)
