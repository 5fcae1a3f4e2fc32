"""Sharded linears with their collectives, adapter included: the ops that MC2 fuses.

              forward                       backward
    column    matmul                        matmul + all-reduce of dx
    row       matmul + all-reduce           matmul
    and where the tokens outside are split:
    column    all-gather + matmul           matmul + reduce-scatter of [dx | u]
    row       matmul + reduce-scatter       all-gather + matmul

A column saves only its own tokens of `x`. For `dA = u^T x`, the narrow `u = s g B` travels to them
beside `dx`, so the adapter adds no collective. Adapters come in whole, and their gradients are this
rank's terms, for an `Enter` to sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lorapass.errors import ModelError
from lorapass.runtime.linear import LoraLinears, as_matrix, kernel_dtype, unflatten_operands
from lorapass.runtime.parallel.collectives import TokenSpans, group_of
from lorapass.runtime.parallel.pieces import Pieces
from lorapass.runtime.sharding import COLUMN, Peers, Sharding
from lorapass.runtime.sites import activation_dtype
from lorapass.runtime.transports.interface import Transport

NEVER = 2**62


@dataclass(frozen=True)
class ShardedLinears(LoraLinears):
    """Columns that share an input, or one row.

    `splits_tokens` says that a column's input, or a row's result, is a token shard. The matmul is
    fused with its collective from `fused_from` tokens on: through shared memory, and otherwise.
    """

    splits_tokens: bool = False
    fused_from: tuple[int, int] = (NEVER, NEVER)

    @property
    def __name__(self) -> str:
        return "lora_linears"

    @property
    def sharding(self) -> Sharding:
        assert self.sites[0].sharding is not None
        return self.sites[0].sharding

    @property
    def is_column(self) -> bool:
        return self.sharding.role == COLUMN

    @property
    def peers(self) -> Peers:
        return self.sharding.peers

    def __call__(
        self,
        x: Tensor,
        operands: Sequence[Sequence[Any]],
        dtypes: Sequence[torch.dtype],
        leading: Sequence[int] | None = None,
    ) -> tuple[Tensor, ...]:
        """`leading` has the whole input's sizes but the last, if `x` is a token shard."""
        frozen = (tensor for site in operands for tensor in site[:2] if tensor is not None)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in frozen):
            raise ModelError("a sharded linear's own weight and bias cannot be trained")
        tokens = TokenSpans(self.peers, tuple(x.shape[:-1] if leading is None else leading))
        function = _Column if self.is_column else _Row
        return function.apply(self, dtypes, tokens, x, *(t for site in operands for t in site))

    def transport(self, like: Tensor, tokens: int) -> Transport:
        group = group_of(self.peers)
        return group.transport(like, tokens >= self.fused_from[not group.shares_memory(like)])

    def describe(self) -> str:
        tokens = ", tokens split" if self.splits_tokens else ""
        fused = ", mc2" if min(self.fused_from) < NEVER else ""
        return f"{super().describe()}; {self.sharding.role}{tokens}{fused}"


def _begin(
    ctx: Any, op: ShardedLinears, tokens: TokenSpans, x: Tensor, flat: Sequence[Any]
) -> tuple[Pieces, Tensor]:
    operands = unflatten_operands(flat)
    parts = [s.part(each, tokens.count) for s, each in zip(op.sites, operands, strict=True)]
    rows = as_matrix(x.to(activation_dtype(op.arithmetic)))
    pieces = Pieces.for_forward(parts, op.arithmetic, rows, tokens.count)
    adapters = [t for site in operands for t in (site.a, site.b) if t is not None]
    ctx.save_for_backward(rows if adapters else None, *pieces.projections, *adapters)
    ctx.op, ctx.tokens, ctx.parts, ctx.x_shape, ctx.x_dtype = op, tokens, parts, x.shape, x.dtype
    return pieces, rows


def _resume(ctx: Any, grad_outputs: Sequence[Tensor]) -> tuple[Pieces, Any, list[Tensor]]:
    rows, *projections = ctx.saved_tensors[: 1 + len(ctx.parts)]
    grads = [as_matrix(grad.to(kernel_dtype(grad.dtype))) for grad in grad_outputs]
    return Pieces(ctx.parts, ctx.op.arithmetic, projections), rows, grads


def _gradients(ctx: Any, grad_x: Tensor | None, pieces: Pieces) -> tuple[Tensor | None, ...]:
    results = [None, None, None, None if grad_x is None else grad_x.reshape(ctx.x_shape)]
    for site, pair in zip(ctx.op.sites, pieces.adapter_grads, strict=True):
        grad_a, grad_b = pair or (None, None)
        if grad_a is not None and ctx.op.is_column:
            grad_b = site.sharding.spread(grad_b, 0)
        elif grad_a is not None:
            grad_a = site.sharding.spread(grad_a, 1)
        results += [None, None, grad_a, grad_b, None]
    return tuple(results)


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: ShardedLinears, dtypes: Any, tokens: TokenSpans, x: Tensor, *flat: Any
    ) -> tuple[Tensor, ...]:
        pieces, rows = _begin(ctx, op, tokens, x, flat)
        outputs = [
            x.new_empty((*tokens.leading, part.format.rows), dtype=kernel_dtype(dtype))
            for part, dtype in zip(pieces.parts, dtypes, strict=True)
        ]

        def multiply(some_rows: Tensor, span: slice) -> None:
            pieces.forward(some_rows, span, [as_matrix(output)[span] for output in outputs])

        if op.splits_tokens:
            op.transport(x, tokens.count).gather(rows, tokens.spans, multiply)
        else:
            multiply(rows, slice(0, tokens.count))
        return tuple(output.to(dtype) for output, dtype in zip(outputs, dtypes, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        pieces, rows, grads = _resume(ctx, grad_outputs)
        tokens, like = ctx.tokens, grads[0]
        width = ctx.x_shape[-1] if ctx.needs_input_grad[3] else 0
        transport = ctx.op.transport(like, tokens.count)

        def multiply(target: Tensor | None, span: slice, accumulate: bool) -> None:
            x = None if rows is None else rows[span]
            pieces.backward(x, span, [grad[span] for grad in grads], target, accumulate)

        def multiply_without_x(target: Tensor, span: slice, accumulate: bool) -> None:
            grad_x, u = target[:, :width] if width else None, target[:, width:]
            pieces.backward_without_x(span, [grad[span] for grad in grads], grad_x, u, accumulate)

        if ctx.op.splits_tokens:
            sums = transport.scatter(multiply_without_x, tokens.spans, like, width + pieces.rank)
            pieces.finish_with_x(rows, tokens.own, sums[:, width:])
            return _gradients(ctx, sums[:, :width] if width else None, pieces)
        if width:
            return _gradients(ctx, transport.reduce(multiply, tokens.spans, like, width), pieces)
        multiply(None, slice(0, tokens.count), False)
        return _gradients(ctx, None, pieces)


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: ShardedLinears, dtypes: Any, tokens: TokenSpans, x: Tensor, *flat: Any
    ) -> tuple[Tensor, ...]:
        pieces, rows = _begin(ctx, op, tokens, x, flat)
        transport, width = op.transport(x, tokens.count), op.sites[0].format.rows

        def multiply(target: Tensor, span: slice, accumulate: bool) -> None:
            pieces.forward(rows[span], span, [target], accumulate)

        if op.splits_tokens:
            result = tokens.as_shard(transport.scatter(multiply, tokens.spans, x, width))
        else:
            result = transport.reduce(multiply, tokens.spans, x, width).view(*tokens.leading, width)
        # Detached, so that autograd lets later ops write to it although it is a view.
        return (result.to(dtypes[0]).detach(),)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        pieces, rows, (grad,) = _resume(ctx, [grad_output])
        tokens, grad_x = ctx.tokens, None
        if ctx.needs_input_grad[3]:
            shape = (math.prod(ctx.x_shape[:-1]), ctx.x_shape[-1])
            grad_x = grad.new_empty(shape, dtype=kernel_dtype(ctx.x_dtype))

        def multiply(some_grads: Tensor, span: slice) -> None:
            x, target = (None if t is None else t[span] for t in (rows, grad_x))
            pieces.backward(x, span, [some_grads], target, False)

        if ctx.op.splits_tokens:
            rounded = grad.to(activation_dtype(ctx.op.arithmetic))
            ctx.op.transport(grad, tokens.count).gather(rounded, tokens.spans, multiply)
        else:
            multiply(grad, slice(0, tokens.count))
        return _gradients(ctx, grad_x, pieces)
