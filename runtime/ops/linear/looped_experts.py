"""Experts on a kernel that has no grouped product: one call of that kernel for each expert."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.runtime.core.spans import length
from lorapass.runtime.kernels import Kernel, KernelArgs
from lorapass.runtime.kernels.grouped import SortedRows, mask_of_expert
from lorapass.runtime.kernels.interface import AdapterGrads
from lorapass.runtime.memory.host_copies import to_device


class _Group(NamedTuple):
    expert: int
    rows: slice


class LoopedExperts:
    """`GroupedExperts` for one call, whose `rows.ends` are these `stops`.

    An idle expert is never read, and gets zero gradients. Rows are added up in the dtype of the
    tensor that takes them. An expert is linear, so `g . y = dx . x`: the gradient of a row's factor
    needs no saved result.
    """

    def __init__(self, kernel: Kernel, stops: Sequence[int], count: int) -> None:
        spans = list(itertools.pairwise([0, *stops]))
        if any(not start <= stop <= count for start, stop in spans):
            raise ModelError(f"the experts' offsets must rise from 0 to at most {count}: {stops}")
        self._kernel = kernel
        self._groups = [
            _Group(at, slice(*span)) for at, span in enumerate(spans) if span[0] < span[1]
        ]
        self._parts: list[KernelArgs] = []

    def forward(
        self,
        x: Tensor,
        stack: KernelArgs,
        rows: SortedRows,
        y: Tensor | None,
        compute_dtype: torch.dtype,
    ) -> Tensor | None:
        self._parts = [_part_of(stack, expert) for expert, _ in self._groups]
        results = None if y is None else _Results(y, self._groups, rows.targets, rows.factors)
        projections: list[Any] = []
        for (_, span), part in zip(self._groups, self._parts, strict=True):
            own = _rows_at(x, rows.sources, span)
            if results is None:
                nothing = own.new_empty(len(own), 0, dtype=torch.float32)
                projections += self._kernel.forward(own, [part.a_alone()], [nothing], compute_dtype)
            else:
                buffer = results.buffer_for(span)
                projections += self._kernel.forward(own, [part], [buffer], compute_dtype)
                results.accept(span, buffer)
        return torch.cat(projections) if stack.a is not None and projections else None

    def backward(
        self,
        x: Tensor | None,
        stack: KernelArgs,
        rows: SortedRows,
        grad: Tensor,
        h: Tensor | None,
        grad_x: Tensor | None,
        grad_factors: Tensor | None,
        compute_dtype: torch.dtype,
    ) -> AdapterGrads:
        factors = rows.factors
        dx = None if grad_x is None else _Results(grad_x, self._groups, rows.sources, factors)
        if grad_factors is not None:
            grad_factors.zero_()
        stacked = [self._new_gradient(each) for each in (stack.a, stack.b) if each is not None]
        for (expert, span), part in zip(self._groups, self._parts, strict=True):
            own: Any = None if x is None else _rows_at(x, rows.sources, span)
            buffer: Any = None if dx is None else dx.buffer_for(span)
            scaled, projection = None, None
            if h is not None:
                scaled, projection = _times(own, factors, span), _times(h[span], factors, span)
            grads = [_rows_at(grad, rows.targets, span)]
            pair: Any = self._kernel.backward(
                scaled, [part], grads, [projection], buffer, compute_dtype
            )[0]
            for whole, adapter_grad in zip(stacked, pair or (), strict=True):
                whole[expert] = adapter_grad
            if grad_factors is not None:
                torch.sum(buffer * own, 1, keepdim=True, out=grad_factors[span])
            if dx is not None:
                dx.accept(span, buffer)
        return (stacked[0], stacked[1]) if stacked else (None, None)

    def weight_gradient(self, x: Tensor, rows: SortedRows, grad: Tensor, experts: int) -> Tensor:
        """`[experts, out, in]`, which only a user who unfreezes the experts asks for."""
        whole = grad.new_zeros(experts, grad.shape[1], x.shape[1], dtype=torch.float32)
        for expert, span in self._groups:
            own = _times(_rows_at(x, rows.sources, span), rows.factors, span)
            whole[expert] = _rows_at(grad, rows.targets, span).float().T @ own.float()
        return whole

    def _new_gradient(self, factor: Tensor) -> Tensor:
        """A tensor for the gradient of `A` or `B`, with the idle experts' zeros in it."""
        idle = sorted(set(range(len(factor))).difference(group.expert for group in self._groups))
        indices = to_device(torch.tensor(idle, dtype=torch.int64, device="cpu"), factor.device)
        return torch.empty_like(factor).index_fill_(0, indices, 0)


class _Results:
    """Collects the experts' rows, each times its factor. With `targets`, it adds them up there."""

    def __init__(
        self, whole: Tensor, groups: list[_Group], targets: Tensor | None, factors: Tensor | None
    ) -> None:
        self._whole, self._targets, self._factors = whole, targets, factors
        self._is_direct = targets is None and factors is None
        whole[groups[-1].rows.stop if groups and targets is None else 0 :].zero_()

    def buffer_for(self, span: slice) -> Tensor:
        if self._is_direct:
            return self._whole[span]
        return self._whole.new_empty(length(span), self._whole.shape[1], dtype=torch.float32)

    def accept(self, span: slice, buffer: Tensor) -> None:
        if self._factors is not None:
            buffer.mul_(self._factors[span])
        if self._targets is not None:
            self._whole.index_add_(0, self._targets[span], buffer)
        elif not self._is_direct:
            self._whole[span] = buffer


def _part_of(stack: KernelArgs, expert: int) -> KernelArgs:
    """One expert. Its dropout mask runs over its rows in the order in which it gets them."""
    weight = stack.weight[expert]
    is_readable = not stack.format.is_quantized and 1 in weight.stride()
    a, b = (None if factor is None else factor[expert] for factor in (stack.a, stack.b))
    mask = mask_of_expert(stack.mask, expert)
    return stack._replace(
        weight=weight if is_readable else weight.contiguous(), a=a, b=b, mask=mask
    )


def _rows_at(rows: Tensor, sources: Tensor | None, span: slice) -> Tensor:
    return rows[span] if sources is None else rows.index_select(0, sources[span])


def _times(rows: Tensor, factors: Tensor | None, span: slice) -> Tensor:
    return rows if factors is None else rows * factors[span]
