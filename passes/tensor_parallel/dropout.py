"""Dropout on a shard or on packed tokens: its part of the mask that one process would draw."""

import operator
from collections.abc import Callable

from torch import fx

from lorapass.passes.ir.edit import insert
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import type_of
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.sharded.dropout import attention_with_factors, dropout_factors


def dropout_shape(node: fx.Node) -> Shape | None:
    """The shape of the mask that this op draws, if it draws one. Ask while its inputs are whole."""
    if has_trait(node, Trait.DROPOUT):
        return type_of(node).shape
    if has_trait(node, Trait.ATTENTION) and getattr(operands(node), "dropout_p", None):
        return (*type_of(node).shape[:-1], type_of(operands(node).key).shape[-2])
    return None


def with_factors(
    node: fx.Node, sizes: Sizes, shape: Shape, own_part: Callable[[fx.Node], fx.Node]
) -> None:
    """Respell `node` to multiply by `own_part` of a whole mask of this `shape`."""
    given, is_dropout = operands(node), has_trait(node, Trait.DROPOUT)
    x, probability = (given.x, given.p) if is_dropout else (given.query, given.dropout_p)
    dtype, device = type_of(x).dtype, node.meta.get("device")
    factors = own_part(
        insert(node, dropout_factors, sizes.build(shape), probability, dtype, device)
    )
    if is_dropout:
        node.target, node.args = operator.mul, (x, factors)
    else:
        arguments = x, given.key, given.value, given.mask, factors, given.is_causal, given.scale
        node.target, node.args = attention_with_factors, arguments
    node.op, node.kwargs = "call_function", {}
