"""The canonical form of a product with a weight, however the model spelt it.

`lower-linears` replaces these ops. One that it leaves still computes the right result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op import declare, result_like
from lorapass.runtime.core.op_costs import OpCost, Rank
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.quant.dense import Dense


def plain_site(shape: Sequence[int], transposed: bool) -> Site:
    """The site of an unquantized matrix or stack, without an adapter."""
    rows, cols = shape[-2:][:: -1 if transposed else 1]
    experts = shape[0] if len(shape) == 3 else 0
    return Site(Dense(rows, cols), transposed, experts=experts)


def _product_type(call: Call, leading: Sequence[Any]) -> TensorType:
    outputs = call.weight.shape[-1 if call.transposed else -2]
    return result_like(call, shape=(*leading, outputs), dtype=call.dtype)


def _experts_type(call: Call) -> TensorType:
    routing = Routing(*call.routing)
    if routing.weights is not None:
        return _product_type(call, routing.weights.shape[:1])
    rows = call.x.shape[:-1] if routing.sources is None else routing.sources.shape
    return _product_type(call, rows)


def _product_cost(call: Call, rank: Rank) -> OpCost:
    flops = 2 * call.result.elements * call.x.shape[-1]
    return op_costs.streamed(call, flops, saves=[call.x, call.weight])


@declare(
    Trait.LIFTED_LINEAR | Trait.RANK_LOCAL,
    result_type=lambda call: _product_type(call, call.x.shape[:-1]),
    cost=_product_cost,
)
def lifted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """`x W^T + bias` as `dtype`. `weight` is `[out, in]`, or `[in, out]` if `transposed`."""
    weight = (weight.T if transposed else weight).to(dtype)
    return F.linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))


@declare(
    Trait.LIFTED_LINEAR | Trait.EXPERTS | Trait.RANK_LOCAL,
    result_type=_experts_type,
    cost=_product_cost,
)
def lifted_expert_linear(
    x: Tensor, weight: Tensor, routing: Any, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """The same for the rows that `Routing` gives each expert, the first dim of `weight`."""
    op = LoraExperts(plain_site(weight.shape, transposed), torch.float32)
    return op(x, [Operands(weight)], [dtype], routing)[0]
