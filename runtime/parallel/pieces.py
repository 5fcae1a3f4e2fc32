"""The kernel's forward and backward on a span of tokens at a time."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from lorapass.runtime.formats import WeightFormat
from lorapass.runtime.kernels import Part, kernel_for
from lorapass.runtime.transports.interface import length, new_sums


class Pieces:
    """Collects each part's `h` for all tokens, and the sums of its `dA` and `dB`."""

    def __init__(
        self, parts: Sequence[Part], arithmetic: torch.dtype, projections: Sequence[Tensor | None]
    ) -> None:
        self.parts, self.arithmetic, self.projections = parts, arithmetic, projections
        self.adapter_grads: list[tuple[Tensor, Tensor] | None] = [None] * len(parts)
        self._ranks = [0 if part.a is None else len(part.a) for part in parts]

    @classmethod
    def for_forward(
        cls, parts: Sequence[Part], arithmetic: torch.dtype, like: Tensor, tokens: int
    ) -> Self:
        projections = [None if p.a is None else new_sums(like, tokens, len(p.a)) for p in parts]
        return cls(parts, arithmetic, projections)

    @property
    def rank(self) -> int:
        """Of all adapters together."""
        return sum(self._ranks)

    def forward(
        self, x: Tensor, span: slice, outputs: Sequence[Tensor], accumulate: bool = False
    ) -> None:
        parts = self._parts_at(span)
        found = kernel_for(x.device).forward(x, parts, outputs, self.arithmetic, accumulate)
        for whole, piece in zip(self.projections, found, strict=True):
            if whole is not None and piece is not None:
                whole[span] = piece

    def backward(
        self,
        x: Tensor | None,
        span: slice,
        grads: Sequence[Tensor],
        grad_x: Tensor | None,
        accumulate: bool,
    ) -> None:
        projections = [None if whole is None else whole[span] for whole in self.projections]
        pairs = kernel_for(grads[0].device).backward(
            x, self._parts_at(span), grads, projections, grad_x, self.arithmetic, accumulate
        )
        for index, (sums, pair) in enumerate(zip(self.adapter_grads, pairs, strict=True)):
            if sums is not None and pair is not None:
                torch._foreach_add_(pair, sums)
            self.adapter_grads[index] = pair

    def backward_without_x(
        self,
        span: slice,
        grads: Sequence[Tensor],
        grad_x: Tensor | None,
        u: Tensor,
        accumulate: bool,
    ) -> None:
        """All but `dA`. Each adapter's `s g B` goes to `u`, side by side."""
        zeros = grads[0].new_zeros(self.parts[0].format.cols).expand(length(span), -1)
        self.backward(zeros, span, grads, grad_x, accumulate)
        for part, grad, target in zip(self.parts, grads, u.split(self._ranks, 1), strict=True):
            if part.b is not None:
                through_b = [_dense(part.b.T * part.scale)]
                kernel_for(u.device).forward(grad, through_b, [target], self.arithmetic, accumulate)

    def finish_with_x(self, x: Tensor | None, span: slice, u: Tensor) -> None:
        """`dA = u^T (m * x)` for the tokens in `span`: the `dA` of an adapter whose `B` is 1."""
        for index, own_u in enumerate(u.split(self._ranks, 1)):
            part, pair = self._parts_at(span)[index], self.adapter_grads[index]
            if part.a is None or pair is None:
                continue
            identity = torch.eye(len(part.a), dtype=torch.float32, device=u.device)
            stand_in = _dense(part.a)._replace(a=part.a, b=identity, mask=part.mask)
            (found,) = kernel_for(u.device).backward(
                x, [stand_in], [own_u], [own_u.contiguous()], None, self.arithmetic
            )
            assert found is not None
            self.adapter_grads[index] = found[0], pair[1]

    def _parts_at(self, span: slice) -> list[Part]:
        return [
            part if part.mask is None else part._replace(mask=part.mask.skipping(span.start))
            for part in self.parts
        ]


def _dense(weight: Tensor) -> Part:
    return Part(weight, WeightFormat("none", weight.shape[0], weight.shape[1]))
