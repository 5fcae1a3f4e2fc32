"""Spell a DoRA linear as plain linears and a rescaling. Its op has the formula."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.runtime.ops.linear.dora import AdapterDropout
from lorapass.runtime.ops.linear.site import Site


@dataclass(frozen=True)
class ExpandDora:
    """Later passes shard, split and stage the parts as they would any model's."""

    name = "expand-dora"

    def apply(self, program: Program) -> None:
        node: Any
        for node in program.nodes:
            weight = node.args[1] if op_name(node) == "lifted_linear" else None
            is_dora = op_name(weight) == "site_weight" and node.args[1].args[6] is not None
            if is_dora and Site.decode(node.args[1].args[4]).transposed == node.args[3]:
                replace(node, _expanded(node))
        erase_unused(program)


def _expanded(node: Any) -> fx.Node:
    x, weight, bias, *options = node.args
    stored, a, b, salt, site, dtype, rescale = weight.args
    result = type_of(node)

    def linear(source: fx.Node, adapter: tuple[Any, Any]) -> fx.Node:
        is_trained = adapter[0] is not None or type_of(source).requires_grad
        kind = result.but(requires_grad=result.requires_grad and is_trained)
        plain = call(
            node, weight.target, (stored, *adapter, None, site, dtype, None), type_of(weight)
        )
        return call(node, node.target, (source, plain, None, *options), kind)

    def add(left: fx.Node, right: fx.Node) -> fx.Node:
        return call(node, operator.add, (left, right), result)

    dropped = x
    if salt is not None:
        dropped = call(node, AdapterDropout(Site.decode(site)), (x, salt), type_of(x).but())
    adapted = linear(dropped, (a, b))
    # The factor is close to 1, which half precision would round it to.
    excess = cast(node, call(node, operator.sub, (rescale, 1), type_of(rescale)), result.dtype)
    total = add(adapted, call(node, operator.mul, (adapted, excess), result))
    if salt is not None:
        rest = call(node, operator.sub, (x, dropped), type_of(x).but())
        total = add(total, linear(rest, (None, None)))
    return total if bias is None else add(total, cast(node, bias, result.dtype))
