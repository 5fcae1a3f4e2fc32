"""A DoRA linear as plain linears and a rescaling.

With `V = W + s B A`, `c = magnitude / |V|` for each output, and dropout's `x'`:

    y = (x - x') W^T + c * (x' V^T) + bias
"""

import operator
from collections.abc import Callable

from lorapass.runtime.lowering.builder import Builder, TensorLike
from lorapass.runtime.lowering.spellings import add_bias
from lorapass.runtime.ops.linear.dora import AdapterDropout
from lorapass.runtime.ops.linear.site import Operands, Site


def lower_dora(
    builder: Builder,
    site: Site,
    x: TensorLike,
    operands: Operands,
    rescale: TensorLike,
    linear: Callable[[TensorLike, Operands], TensorLike],
) -> TensorLike:
    """`y`, for `rescale` as `c`. `linear` makes a plain LoRA linear of this site."""
    weight, bias, a, b, salt = operands
    dropped = x if salt is None else builder.call(AdapterDropout(site), x, salt)
    y = linear(dropped, Operands(weight, a=a, b=b))
    # The factor is close to 1, which half precision would round it to.
    excess = builder.cast(builder.elementwise(operator.sub, rescale, 1), builder.type_of(y).dtype)
    y = builder.elementwise(operator.add, y, builder.elementwise(operator.mul, y, excess))
    if salt is not None:
        rest = linear(builder.elementwise(operator.sub, x, dropped), Operands(weight))
        y = builder.elementwise(operator.add, y, rest)
    return add_bias(builder, y, bias)
