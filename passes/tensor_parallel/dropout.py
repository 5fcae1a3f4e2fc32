"""Give a local op that drops out its part of the mask that one process would draw."""

import operator
from collections.abc import Callable

from torch import fx

from lorapass.passes.ir.edit import call
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import type_of
from lorapass.runtime.core.tensor_type import Shape, TensorType
from lorapass.runtime.ops.sharded.dropout import attention_with_factors, dropout_factors


def dropout_shape(node: fx.Node) -> Shape | None:
    """The shape of the mask that this op draws, if it draws one. Ask while its inputs are whole."""
    if op_name(node) == "dropout":
        return type_of(node).shape
    if op_name(node) == "attention" and argument(node, 4, "dropout_p", 0):
        return (*type_of(node).shape[:-1], type_of(argument(node, 1, "key")).shape[-2])
    return None


def with_factors(
    node: fx.Node, sizes: Sizes, shape: Shape, own_part: Callable[[fx.Node], fx.Node]
) -> None:
    is_dropout = op_name(node) == "dropout"
    x = argument(node, 0, "input" if is_dropout else "query")
    probability = argument(node, 1, "p", 0.5) if is_dropout else argument(node, 4, "dropout_p")
    arguments = (sizes.build(shape), probability, type_of(x).dtype, node.meta.get("device"))
    factors = own_part(call(node, dropout_factors, arguments, TensorType(shape, type_of(x).dtype)))
    if is_dropout:
        node.target, node.args = operator.mul, (x, factors)
    else:
        key, value, mask = (
            argument(node, *at) for at in enumerate(("key", "value", "attn_mask"), 1)
        )
        causal, scale = argument(node, 5, "is_causal", False), node.kwargs.get("scale")
        node.target, node.args = (
            attention_with_factors,
            (x, key, value, mask, factors, causal, scale),
        )
    node.op, node.kwargs = "call_function", {}
