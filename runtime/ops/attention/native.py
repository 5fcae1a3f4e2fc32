"""Native attention, in which each query sees one range of keys, and the others cost nothing.

Causal masks, sliding windows, padding on either side and packed rows are all such ranges.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.notices import notice
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.strides import with_contiguous_features
from lorapass.runtime.kernels import Operations
from lorapass.runtime.kernels.cpu.operations import AttentionTensors
from lorapass.runtime.memory.heap import new_buffer


class Ranges(NamedTuple):
    bounds: Tensor  # [batch or 1, queries or 1, 2]
    keys: int


@dataclass(frozen=True)
class KeyRanges(Op):
    """The ranges of a boolean mask. None if it has gaps, or differs between heads."""

    operations: Operations

    def __call__(self, mask: Tensor) -> Ranges | None:
        mask = mask[(None,) * (4 - mask.ndim)]
        distinct = tuple(slice(None if stride else 1) for stride in mask.stride()[:3])
        bounds = self.operations.key_ranges(mask[distinct].contiguous())
        if bounds is None or not bounds.shape[1] or (bounds != bounds[:, :1]).any():
            return None
        return Ranges(bounds[:, 0], mask.shape[-1])


@dataclass(frozen=True)
class Attention(Op):
    """`scaled_dot_product_attention` with `enable_gqa`, for `[batch, heads, tokens, features]`.

    The result has the dtype of `value`, and lies in memory as `[batch, tokens, heads, features]`.
    """

    operations: Operations
    is_causal: bool = False
    compute_dtype: torch.dtype = torch.float32

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        ranges: Ranges | None = None,
        scale: float | None = None,
    ) -> Tensor:
        if mask is not None and (ranges is None or ranges.keys != key.shape[2]):
            notice("an attention mask is not one range of keys per query: torch's attention runs.")
            wide = query.float(), key.float(), value.float()
            result = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
            return result.to(value.dtype)
        if not len(query) == len(key) == len(value):
            (batch,) = torch.broadcast_shapes(query.shape[:1], key.shape[:1], value.shape[:1])
            query, key, value = (each.expand(batch, -1, -1, -1) for each in (query, key, value))
        bounds = None
        if ranges is not None:
            bounds = ranges.bounds.expand(-1, query.shape[2], 2).contiguous()
        if scale is None:
            scale = max(query.shape[-1], 1) ** -0.5
        inputs = map(with_contiguous_features, (query, key, value))
        return _Attention.apply(self, scale, bounds, *inputs).transpose(1, 2)

    def describe(self) -> str:
        return "native, causal" if self.is_causal else "native"


class _Attention(torch.autograd.Function):
    """Saves its inputs, its output and each query's log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        op: Attention,
        scale: float,
        bounds: Tensor | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        batch, heads, tokens, _ = query.shape
        output = new_buffer(value, (batch, tokens, heads, value.shape[-1]))
        log_sums = query.new_empty(batch * heads * tokens, dtype=torch.float32)
        tensors = AttentionTensors(query, key, value, output.transpose(1, 2))
        op.operations.attention(
            tensors, log_sums, scale, op.is_causal, bounds, None, op.compute_dtype
        )
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.op, ctx.scale, ctx.bounds = op, scale, bounds
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        tensors = AttentionTensors(query, key, value, output.transpose(1, 2))
        grad = with_contiguous_features(grad).transpose(1, 2)
        grads = AttentionTensors(_by_token(query), _by_token(key), _by_token(value), grad)
        ctx.op.operations.attention(
            tensors, log_sums, ctx.scale, ctx.op.is_causal, ctx.bounds, grads, ctx.op.compute_dtype
        )
        return None, None, None, *grads[:3]


def _by_token(like: Tensor) -> Tensor:
    """Laid out as the linear before it takes its gradient."""
    batch, heads, tokens, features = like.shape
    return new_buffer(like, (batch, tokens, heads, features)).transpose(1, 2)
