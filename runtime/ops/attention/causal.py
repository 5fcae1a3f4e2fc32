"""Attention that does not pay for a mask which only says "causal"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def is_causal_mask(mask: Tensor) -> bool:
    """Whether a boolean mask is exactly the lower triangle of a square."""
    if mask.shape[-1] != mask.shape[-2]:
        return False
    triangle = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return torch.equal(mask, triangle.expand_as(mask))


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, causal: bool, **options: Any
) -> Tensor:
    """Scaled dot-product attention. `causal` is `is_causal_mask(mask)`."""
    if causal and mask.shape[-1] == query.shape[-2] == key.shape[-2]:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
    return F.scaled_dot_product_attention(query, key, value, mask, **options)
