"""The kernel's forward and backward on a span of tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.kernels import Part, kernel_for
from lorapass.runtime.kernels.interface import AdapterGrads

# One `[tokens, rank]` matrix for each part that has an adapter.
Narrow = Sequence[Tensor | None]


class Pieces:
    """Sums each part's `dA` and `dB` over the spans. `links` are for half adapters."""

    def __init__(self, parts: Sequence[Part], arithmetic: torch.dtype) -> None:
        self.parts, self.arithmetic = parts, arithmetic
        self.adapter_grads: list[AdapterGrads] = [(None, None)] * len(parts)

    def forward(
        self,
        x: Tensor,
        span: slice,
        outputs: Sequence[Tensor],
        accumulate: bool = False,
        links: Narrow | None = None,
    ) -> list[Tensor | None]:
        parts = self._parts_at(span, links)
        return kernel_for(x.device).forward(x, parts, outputs, self.arithmetic, accumulate)

    def backward(
        self,
        x: Tensor | None,
        span: slice,
        grads: Sequence[Tensor],
        projections: Narrow,
        grad_x: Tensor | None,
        accumulate: bool = False,
        links: Narrow | None = None,
    ) -> None:
        pairs = kernel_for(grads[0].device).backward(
            x, self._parts_at(span, links), grads, projections, grad_x, self.arithmetic, accumulate
        )
        for index, pair in enumerate(pairs):
            if pair is not None:
                grad_a, grad_b = map(_added, self.adapter_grads[index], pair)
                self.adapter_grads[index] = grad_a, grad_b

    def new_narrow(self, like: Tensor, tokens: int) -> list[Tensor | None]:
        return [
            like.new_empty((tokens, part.rank), dtype=torch.float32) if part.rank else None
            for part in self.parts
        ]

    def halves(self, weight_has_a: bool) -> tuple["Pieces", "Pieces"]:
        """The weights with one factor of their adapters, and the other factors alone."""
        if weight_has_a:
            weights = [part._replace(b=None) for part in self.parts]
            others = [part.b_alone() for part in self.parts]
        else:
            weights = [part._replace(a=None, mask=None) for part in self.parts]
            others = [part.a_alone() for part in self.parts]
        return Pieces(weights, self.arithmetic), Pieces(others, self.arithmetic)

    def _parts_at(self, span: slice, links: Narrow | None) -> list[Part]:
        return [
            part._replace(
                mask=part.mask and part.mask.skipping(span.start),
                link=link,
                live=part.live and part.live.skipping(span.start),
            )
            for part, link in zip(self.parts, links or [None] * len(self.parts), strict=True)
        ]


def rows_of(matrices: Narrow, span: slice) -> list[Tensor | None]:
    return [None if matrix is None else matrix[span] for matrix in matrices]


def write_each(targets: Narrow, sources: Narrow, accumulate: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            (target.add_ if accumulate else target.copy_)(source)


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    return term if total is None or term is None else total.add_(term)
