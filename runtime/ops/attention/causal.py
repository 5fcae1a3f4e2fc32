"""Attention that does not pay for a mask which only says "causal"."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op import attention_type, declare
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.traits import Trait


@declare(Trait.METADATA)
def is_causal_mask(mask: Tensor) -> bool:
    """Whether a boolean mask is exactly the lower triangle of a square."""
    if mask.shape[-1] != mask.shape[-2]:
        return False
    triangle = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return torch.equal(mask, triangle.expand_as(mask))


def _cost(call: Call, rank: op_costs.Rank) -> op_costs.OpCost:
    if call.dropout_p:
        return op_costs.spelt_out_attention(call)
    return op_costs.fused_attention(call, is_causal=True)


@declare(
    Trait.ATTENTION, result_type=lambda call: attention_type(call).but(dtype=call.dtype), cost=_cost
)
def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    is_triangle: bool,
    dtype: torch.dtype,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's attention, whose result has `dtype`. `is_triangle` is `is_causal_mask(mask)`."""
    is_causal = is_triangle and mask.shape[-1] == query.shape[-2] == key.shape[-2]
    result = F.scaled_dot_product_attention(
        query, key, value, None if is_causal else mask, dropout_p, is_causal,
        scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip
    return result.to(dtype)
