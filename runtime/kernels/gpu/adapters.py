"""Launch the programs for an adapter's narrow products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.gpu.launching import (
    TRITON_DTYPES,
    Tiling,
    launch,
    power_of_two,
    rows_of,
)
from lorapass.runtime.kernels.gpu.programs import adapters
from lorapass.runtime.kernels.gpu.programs.adapters import Gradient, Projection, Spread
from lorapass.runtime.kernels.gpu.programs.dropout import MaskWords
from lorapass.runtime.random.dropout_hash import Mask

_PROJECTING = Tiling(16, 256, stages=4)
_GRADIENTS = Tiling(64, 64, stages=4)
_SPREADING = Tiling(32, 128)
_FEWEST_RANKS, _MOST_RANKS = 16, 64


def project(left: Tensor, buffer: Tensor, jobs: Sequence[Projection], is_backward: bool) -> None:
    """Fill `left` from the jobs' sources, and from the adapters in `buffer`."""
    tiling, rank = _PROJECTING, max(job.rank for job in jobs)
    ranks = rank_step(rank)
    # Its shared memory holds `stages` blocks of the widest source, and of the factor.
    itemsize = max(left.itemsize, *(job.source.itemsize for job in jobs))
    cols = tiling.cols * 2 // itemsize * _FEWEST_RANKS // ranks
    grid = ceil_div(len(left), tiling.rows) * len(jobs), max(ceil_div(rank, ranks), 1)
    launch(
        adapters.project, grid, left.device, *rows_of(left), *rows_of(buffer), len(left),
        tuple(jobs), len(jobs), is_backward, tiling.rows, cols, ranks, TRITON_DTYPES[left.dtype],
        **tiling.options,
    )  # fmt: skip


def add_dropped(result: Tensor, left: Tensor, buffer: Tensor, jobs: Sequence[Spread]) -> None:
    """Add each job's `m * (u A)`, with `u` from `left` and `A` from `buffer`."""
    tiling, (tokens, width) = _SPREADING, result.shape
    launch(
        adapters.add_dropped, (ceil_div(tokens, tiling.rows), ceil_div(width, tiling.cols)),
        result.device, *rows_of(result), *rows_of(left), *rows_of(buffer), tokens, width,
        tuple(jobs), len(jobs), tiling.rows, tiling.cols, _FEWEST_RANKS, TRITON_DTYPES[left.dtype],
        **tiling.options,
    )  # fmt: skip


class Gradients:
    """Collects products for `dA` and `dB`, which hold their values after `compute`.

    With `ends`, each is a stack: an expert's product runs over its own rows, times their `factors`.
    """

    def __init__(
        self, compute_dtype: torch.dtype, ends: Tensor | None = None, factors: Tensor | None = None
    ) -> None:
        self._compute_dtype, self._ends, self._factors = compute_dtype, ends, factors
        self._jobs: list[Gradient] = []
        self._programs = 0

    def of_a(
        self, x: Tensor, u: Tensor, mask: Mask | None, scale: float = 1, rows: Tensor | None = None
    ) -> Tensor:
        """`scale * u^T (m * x[rows])`."""
        width, rank = x.shape[1], u.shape[1]
        return self._add((rank, width), (1, width), x, rows, u, scale, mask)

    def of_b(self, grad: Tensor, h: Tensor, scale: float, rows: Tensor | None = None) -> Tensor:
        """`scale * grad[rows]^T h`."""
        width, rank = grad.shape[1], h.shape[1]
        return self._add((width, rank), (rank, 1), grad, rows, h, scale, None)

    def compute(self) -> None:
        if not self._jobs:
            return
        tiling, jobs, narrow = _GRADIENTS, self._jobs, self._jobs[0].narrow
        rank = max(job.rank for job in jobs)
        ranks = rank_step(rank)
        itemsize = max(self._compute_dtype.itemsize, *(job.wide.itemsize for job in jobs))
        tokens = max(tiling.rows * 2 // itemsize // (1 + (ranks > _FEWEST_RANKS)), _FEWEST_RANKS)
        grid = self._programs, ceil_div(rank, ranks), 1 if self._ends is None else len(self._ends)
        launch(
            adapters.adapter_gradients, grid, narrow.device, tuple(jobs), len(narrow), self._ends,
            self._factors, len(jobs), tokens, tiling.cols, ranks,
            TRITON_DTYPES[self._compute_dtype],
            **tiling.options,
        )  # fmt: skip

    def _add(
        self,
        shape: tuple[int, int],
        strides: tuple[int, int],
        wide: Tensor,
        rows: Tensor | None,
        narrow: Tensor,
        scale: float,
        mask: Mask | None,
    ) -> Tensor:
        stack = () if self._ends is None else (len(self._ends),)
        result, width = wide.new_empty((*stack, *shape), dtype=torch.float32), wide.shape[1]
        job = Gradient(
            self._programs, result, *strides, *rows_of(wide), rows, width,
            *rows_of(narrow), narrow.shape[1], float(scale), MaskWords.of(mask),
        )  # fmt: skip
        self._jobs.append(job)
        self._programs += ceil_div(width, _GRADIENTS.cols)
        return result


def rank_step(rank: int) -> int:
    """How much of a rank one program takes."""
    return min(max(power_of_two(rank), _FEWEST_RANKS), _MOST_RANKS)
