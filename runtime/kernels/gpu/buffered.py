"""Long batches: decode all parts into one reused buffer, and let cuBLAS multiply.

The adapter rides along as `r` more columns of the inner dimension, so it costs no pass over the
result, and is never rounded against `W`. For two parts:

             | W1  s B1  0    |      y1 = [x  h1 h2] [W1  s B1  0]^T
    buffer = | W2  0     s B2 |      u  = [g1 g2] times the columns of B
             | A1             |      dx = [g1 g2  u1 u2] times the columns of W and A
             | A2             |
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lorapass.runtime.formats import ceil_div
from lorapass.runtime.kernels.gpu.launching import launch, rows_of
from lorapass.runtime.kernels.gpu.programs.dropout import drop
from lorapass.runtime.kernels.gpu.weights import decode_into
from lorapass.runtime.kernels.interface import AdapterGrads, Part
from lorapass.runtime.kernels.products import multiply, product
from lorapass.runtime.masks import FEATURE_STRIDE, Mask

# cuBLAS is fastest on rows that start on a cache line.
_ROW_ALIGNMENT = 64
_DROPPED_ROWS, _DROPPED_COLS = 4, 512

# By device and stream. Work on one stream runs in order, so the next user may overwrite it.
_BUFFERS: dict[tuple[torch.device, int], Tensor] = {}


def forward(
    x: Tensor,
    parts: Sequence[Part],
    outputs: Sequence[Tensor],
    arithmetic: torch.dtype,
    accumulate: bool,
) -> list[Tensor | None]:
    rows, ranks, width = *_spans(parts), x.shape[1]
    with _decoded(parts, rows, ranks, width, x, arithmetic) as buffer:
        left = _side_by_side([x], ranks[-1].stop, arithmetic)
        own_x, all_h, all_a = left[:, :width], left[:, width:], buffer[rows[-1].stop :, :width]
        if _are_plain(parts):
            multiply(all_h, own_x, all_a.T)
        else:
            for part, span in zip(parts, ranks, strict=True):
                if part.a is not None:
                    multiply(all_h[:, span], _dropped(own_x, part.mask), all_a[span].T)
                elif part.link is not None:
                    all_h[:, span] = part.link
        for part, span, output in zip(parts, rows, outputs, strict=True):
            multiply(output, left, buffer[span].T, accumulate)
            if part.bias is not None:
                output += part.bias
    return [
        part.link if part.a is None else _own_fp32(all_h[:, span])
        for part, span in zip(parts, ranks, strict=True)
    ]


def backward(
    x: Tensor | None,
    parts: Sequence[Part],
    grads: Sequence[Tensor],
    projections: Sequence[Tensor | None],
    grad_x: Tensor | None,
    arithmetic: torch.dtype,
    accumulate: bool,
) -> list[AdapterGrads | None]:
    rows, ranks = _spans(parts)
    height, width = rows[-1].stop, 0 if grad_x is None else grad_x.shape[1]
    with _decoded(parts, rows, ranks, width, grads[0], arithmetic) as buffer:
        left = _side_by_side(grads, ranks[-1].stop, arithmetic)
        all_g, all_u = left[:, :height], left[:, height:]
        multiply(all_u, all_g, buffer[:height, width:])
        for part, span in zip(parts, ranks, strict=True):
            if part.link is not None and part.b is None:
                all_u[:, span] = part.link
            elif part.link is not None:
                part.link.copy_(all_u[:, span])
        if grad_x is not None and all(part.mask is None for part in parts):
            multiply(grad_x, left, buffer[:, :width], accumulate)
        elif grad_x is not None:
            multiply(grad_x, all_g, buffer[:height, :width], accumulate)
            for part, span in zip(parts, ranks, strict=True):
                if part.a is not None:
                    through_a = product(all_u[:, span], buffer[height:, :width][span])
                    _add_dropped(grad_x, through_a, part.mask)
    grads_a = _grads_of_a(x, parts, ranks, all_u)
    grads_b = [
        _grad_of_b(part, all_g[:, span], h)
        for part, span, h in zip(parts, rows, projections, strict=True)
    ]
    pairs = zip(parts, grads_a, grads_b, strict=True)
    return [(grad_a, grad_b) if part.rank else None for part, grad_a, grad_b in pairs]


def _grads_of_a(
    x: Tensor | None, parts: Sequence[Part], ranks: Sequence[slice], all_u: Tensor
) -> list[Tensor | None]:
    if all(part.a is None for part in parts):
        return [None] * len(parts)
    if x is None:
        raise ValueError("the backward of an adapter needs x and its projection")
    x = x.to(all_u.dtype)
    together = product(all_u.T, x) if _are_plain(parts) else None

    def grad_of(part: Part, span: slice) -> Tensor:
        if together is not None:
            return together[span]
        return product(all_u[:, span].T, _dropped(x, part.mask))

    return [None if p.a is None else grad_of(p, s) for p, s in zip(parts, ranks, strict=True)]


def _grad_of_b(part: Part, grad: Tensor, h: Tensor | None) -> Tensor | None:
    if part.b is None:
        return None
    assert h is not None
    return product(grad.T, torch.mul(h, part.scale, out=grad.new_empty(h.shape)))


@contextlib.contextmanager
def _decoded(
    parts: Sequence[Part],
    rows: Sequence[slice],
    ranks: Sequence[slice],
    width: int,
    like: Tensor,
    dtype: torch.dtype,
) -> Iterator[Tensor]:
    """The buffer. With a `width` of 0 it has only the columns of `B`."""
    height, rank = rows[-1].stop, ranks[-1].stop
    stride = _aligned(width + rank)
    size = (height + rank) * stride * dtype.itemsize
    key = like.device, torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
    memory = _BUFFERS.pop(key, None)  # Meanwhile, another thread would get one of its own.
    if memory is None or len(memory) < size:
        del memory
        with torch.inference_mode(False):
            memory = torch.empty(_aligned(max(size, 1)), dtype=torch.uint8, device=like.device)
    buffer = memory.view(dtype).as_strided((height + rank, width + rank), (stride, 1))
    if buffer.numel():
        for part, own_rows, own_ranks in zip(parts, rows, ranks, strict=True):
            decode_into(buffer, part, own_rows.start, own_ranks.start, rank, has_weight=width > 0)
    yield buffer
    _BUFFERS[key] = memory


def _side_by_side(matrices: Sequence[Tensor], spare: int, dtype: torch.dtype) -> Tensor:
    """The matrices as one of `dtype`, with `spare` unset columns after them."""
    if len(matrices) == 1 and not spare:
        return matrices[0].to(dtype)
    widths = [matrix.shape[1] for matrix in matrices]
    total = sum(widths) + spare
    joined = matrices[0].new_empty((len(matrices[0]), _aligned(total)), dtype=dtype)[:, :total]
    for target, matrix in zip(joined.split([*widths, spare], 1), matrices, strict=False):
        target.copy_(matrix)
    return joined


def _dropped(x: Tensor, mask: Mask | None) -> Tensor:
    return x if mask is None else _drop_into(x.new_empty(x.shape), x, mask, accumulate=False)


def _add_dropped(total: Tensor, x: Tensor, mask: Mask | None) -> Tensor:
    return total.add_(x) if mask is None else _drop_into(total, x, mask, accumulate=True)


def _drop_into(result: Tensor, x: Tensor, mask: Mask, accumulate: bool) -> Tensor:
    tokens, width = x.shape
    low, high = mask.key + mask.first_token, mask.key >> 32
    words = map(_signed, (low, high, mask.first_feature, FEATURE_STRIDE, mask.threshold))
    launch(
        drop, (ceil_div(tokens, _DROPPED_ROWS), ceil_div(width, _DROPPED_COLS)),
        *rows_of(result), *rows_of(x), tokens, width, *words, 1 / (1 - mask.probability),
        _DROPPED_ROWS, _DROPPED_COLS, accumulate,
    )  # fmt: skip
    return result


def _are_plain(parts: Sequence[Part]) -> bool:
    """Whether one product serves every `A`."""
    return all(part.mask is None and (part.a is not None or not part.rank) for part in parts)


def _spans(parts: Sequence[Part]) -> tuple[list[slice], list[slice]]:
    """Each part's place among all outputs, and among all ranks."""
    rows = itertools.accumulate((part.format.rows for part in parts), initial=0)
    ranks = itertools.accumulate((part.rank for part in parts), initial=0)
    return (
        [slice(*ends) for ends in itertools.pairwise(rows)],
        [slice(*ends) for ends in itertools.pairwise(ranks)],
    )


def _own_fp32(view: Tensor) -> Tensor:
    return view.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _aligned(count: int) -> int:
    return ceil_div(count, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _signed(word: int) -> int:
    """Its low 32 bits. Triton would compile anew for each integer type."""
    return (word + 2**31) % 2**32 - 2**31
