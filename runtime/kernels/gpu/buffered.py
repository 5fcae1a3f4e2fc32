"""Long batches: decode all parts into one reused buffer, and let cuBLAS multiply.

The adapter rides along as `r` more columns of the inner dimension, so it costs no pass over the
result, and is never rounded against `W`. For two parts:

             | W1  s B1  0    |      y1 = [x  h1 h2] [W1  s B1  0]^T
    buffer = | W2  0     s B2 |      u  = [g1 g2] times the columns of B
             | A1             |      dx = [g1 g2  u1 u2] times the columns of W and A
             | A2             |

The matrix in brackets on the left is `left`. One launch fills the buffer, and one fills `left`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.gpu.adapters import Gradients, add_dropped, project
from lorapass.runtime.kernels.gpu.programs.adapters import Projection, Spread
from lorapass.runtime.kernels.gpu.programs.dropout import MaskWords
from lorapass.runtime.kernels.gpu.weights import decode_into
from lorapass.runtime.kernels.interface import AdapterGrads, KernelArgs
from lorapass.runtime.kernels.products import multiply

# cuBLAS is fastest on rows that start on a cache line.
_ROW_ALIGNMENT = 64

# By device and stream. Work on one stream runs in order, so the next user may overwrite it.
_BUFFERS: dict[tuple[torch.device, int], Tensor] = {}


class _Placed(NamedTuple):
    """A part, and where it starts among all outputs and among all ranks."""

    part: KernelArgs
    rank: int
    first_row: int
    first_rank: int

    def outputs_in(self, matrix: Tensor, dim: int) -> Tensor:
        return matrix.narrow(dim, self.first_row, self.part.format.rows)

    def ranks_in(self, left: Tensor, wide: int) -> Tensor:
        return left.narrow(1, wide + self.first_rank, self.rank)


def forward(
    x: Tensor,
    parts: Sequence[KernelArgs],
    outputs: Sequence[Tensor],
    compute_dtype: torch.dtype,
    accumulate: bool,
) -> list[Tensor | None]:
    (placed, height, ranks), (tokens, width) = _place(parts), x.shape
    projections = [
        part.half_buffer if part.a is None else x.new_empty((tokens, rank), dtype=torch.float32)
        for part, rank, *_ in placed
    ]
    with _decoded(parts, height, width, ranks, x, compute_dtype) as buffer:
        if ranks:
            left = _new_left(x, width + ranks, compute_dtype)
            jobs: list[Projection] = []
            for each, h in zip(placed, projections, strict=True):
                if each.part.a is not None:
                    copy_at = None if jobs or not height else 0
                    a_at = (height + each.first_rank) * buffer.stride(0)
                    factor = a_at, each.rank, width + each.first_rank
                    mask = MaskWords.of(each.part.mask)
                    jobs.append(Projection(x, x.stride(0), width, copy_at, *factor, h, mask))
                elif h is not None:
                    each.ranks_in(left, width).copy_(h)
            project(left, buffer, jobs or [_copying(x, 0)], is_backward=False)
        else:
            left = x.to(compute_dtype)
        for each, output in zip(placed, outputs, strict=True):
            multiply(output, left, each.outputs_in(buffer, 0).T, accumulate)
            if each.part.bias is not None:
                output += each.part.bias
    return projections


def backward(
    x: Tensor | None,
    parts: Sequence[KernelArgs],
    grads: Sequence[Tensor],
    projections: Sequence[Tensor | None],
    grad_x: Tensor | None,
    compute_dtype: torch.dtype,
    accumulate: bool,
) -> list[AdapterGrads | None]:
    (placed, height, ranks), width = _place(parts), 0 if grad_x is None else grad_x.shape[1]
    with _decoded(parts, height, width, ranks, grads[0], compute_dtype) as buffer:
        if ranks or len(grads) > 1:
            left = _new_left(grads[0], height + ranks, compute_dtype)
            _fill_with_gradients(left, buffer, placed, grads, height, width)
        else:
            left = grads[0].to(compute_dtype)
        if grad_x is not None and all(part.mask is None for part in parts):
            multiply(grad_x, left, buffer[:, :width], accumulate)
        elif grad_x is not None:
            multiply(grad_x, left[:, :height], buffer[:height, :width], accumulate)
            spreads = [
                Spread(height + at, (height + at) * buffer.stride(0), rank, MaskWords.of(part.mask))
                for part, rank, _, at in placed
                if part.a is not None
            ]
            add_dropped(grad_x, left, buffer, spreads)

    gradients = Gradients(compute_dtype)
    pairs: list[AdapterGrads | None] = []
    for each, h in zip(placed, projections, strict=True):
        part, grad_a, grad_b = each.part, None, None
        if part.a is not None:
            if x is None:
                raise ValueError("the backward of an adapter needs x and its projection")
            grad_a = gradients.of_a(x, each.ranks_in(left, height), part.mask)
        if part.b is not None:
            assert h is not None
            grad_b = gradients.of_b(each.outputs_in(left, 1), h, part.scale)
        pairs.append((grad_a, grad_b) if each.rank else None)
    gradients.compute()
    return pairs


def _fill_with_gradients(
    left: Tensor,
    buffer: Tensor,
    placed: Sequence[_Placed],
    grads: Sequence[Tensor],
    height: int,
    width: int,
) -> None:
    jobs = []
    for each, grad in zip(placed, grads, strict=True):
        part, rank, first_row, first_rank = each
        job = _copying(grad, first_row)
        if part.b is not None:
            b_at = first_row * buffer.stride(0) + width + first_rank
            job = Projection(*job[:4], b_at, rank, height + first_rank, part.half_buffer, None)
        elif part.half_buffer is not None:
            each.ranks_in(left, height).copy_(part.half_buffer)
        elif rank:
            each.ranks_in(left, height).zero_()
        jobs.append(job)
    project(left, buffer, jobs, is_backward=True)


def _copying(source: Tensor, first_col: int) -> Projection:
    return Projection(source, source.stride(0), source.shape[1], first_col, None, 0, 0, None, None)


@contextlib.contextmanager
def _decoded(
    parts: Sequence[KernelArgs],
    height: int,
    width: int,
    ranks: int,
    like: Tensor,
    dtype: torch.dtype,
) -> Iterator[Tensor]:
    """The buffer. With a `width` of 0 it has only the columns of `B`."""
    stride, device = _aligned(width + ranks), like.device
    size = (height + ranks) * stride * dtype.itemsize
    key = device, torch.cuda.current_stream(device).cuda_stream if like.is_cuda else 0
    memory = _BUFFERS.pop(key, None)  # Meanwhile, another thread would get one of its own.
    if memory is None or memory.numel() < size:
        del memory
        with torch.inference_mode(False):
            memory = torch.empty(_aligned(max(size, 1)), dtype=torch.uint8, device=device)
    buffer = memory.view(dtype).as_strided((height + ranks, width + ranks), (stride, 1))
    if size:
        decode_into(buffer, parts, width)
    yield buffer
    _BUFFERS[key] = memory


def _new_left(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided((like.shape[0], width), (_aligned(width), 1), dtype=dtype)


def _place(parts: Sequence[KernelArgs]) -> tuple[list[_Placed], int, int]:
    """Also the numbers of all outputs and of all ranks."""
    placed, rows, ranks = [], 0, 0
    for part in parts:
        placed.append(_Placed(part, rank := part.rank, rows, ranks))
        rows, ranks = rows + part.format.rows, ranks + rank
    return placed, rows, ranks


def _aligned(count: int) -> int:
    return ceil_div(count, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
