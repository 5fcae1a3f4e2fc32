"""The masks of `masks.py`, made where they are used."""

import triton
import triton.language as tl

from lorapass.runtime.kernels.gpu.programs.elements import read, span, write


@triton.jit
def _mix(words):
    words = (words ^ (words >> 16)) * 0x21F0AAAD
    words = (words ^ (words >> 15)) * 0x735A2D97
    return words ^ (words >> 15)


@triton.jit(do_not_specialize=["tokens", "low", "high", "first_feature", "step", "threshold"])
def drop(
    result, result_stride, x, x_stride, tokens, width, low, high, first_feature, step, threshold,
    factor, ROWS: tl.constexpr, COLS: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """`m * x`. The 32-bit words come as signed integers, and `low` has the first token added."""
    row, col = span(tl.program_id(0), ROWS)[:, None], span(tl.program_id(1), COLS)[None, :]
    inside = (row < tokens) & (col < width)
    of_row = _mix(_mix((row + low).to(tl.uint32)) ^ high.to(tl.uint32))
    words = _mix(of_row + ((col + first_feature) * step).to(tl.uint32))
    values = read(x + row * x_stride + col, inside)
    values = values * tl.where(words >= threshold.to(tl.uint32), factor, 0.0)
    places = result + row * result_stride + col
    if ACCUMULATE:
        values += read(places, inside)
    write(places, values, inside)
