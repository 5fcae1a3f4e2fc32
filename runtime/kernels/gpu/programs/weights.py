"""Decode a weight, into a buffer or straight into a product. `formats.py` has the layout."""

import triton
import triton.language as tl

from lorapass.runtime.formats import BLOCKS_PER_NESTED_SCALE
from lorapass.runtime.kernels.gpu.programs.elements import read, rounded, span, write

DENSE, FOUR_BIT, INT8 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_NESTED = tl.constexpr(BLOCKS_PER_NESTED_SCALE)
# How much of an adapter's rank is handled at a time.
_STEP = tl.constexpr(16)


@triton.jit
def _tile(
    weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
    scales_at, nested_at, offset_at, scales_per_row, rows, first_col,
    WIDTH: tl.constexpr, ENCODING: tl.constexpr, BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """`[ROWS, COLS]` fp32 values, 0 outside the weight. Each `RUN` columns share a scale.

    Only double quantization has `scale_values`, and only a shard has `row_starts`.
    """
    row, has_row = rows[:, None], rows[:, None] < height
    col = (first_col + tl.arange(0, COLS))[None, :]
    inside = has_row & (col < WIDTH)
    if ENCODING == DENSE:
        values = read(weight + row * row_stride + col.to(tl.int64) * col_stride, inside)
    else:
        if ENCODING == INT8:
            octets = tl.load(weight + row * WIDTH + col, mask=inside, other=0)
            values = octets.to(tl.int8, bitcast=True).to(tl.float32)
        elif RUN > 1:
            pair = (first_col // 2 + tl.arange(0, COLS // 2))[None, :]
            places = weight + row * (WIDTH // 2) + pair
            octets = tl.load(places, mask=has_row & (pair < WIDTH // 2), other=0).to(tl.int32)
            values = tl.interleave(
                tl.load(code_values + (octets >> 4)), tl.load(code_values + (octets & 15))
            )
        else:
            flat = row * WIDTH + col
            octets = tl.load(weight + (flat >> 1), mask=inside, other=0).to(tl.int32)
            values = tl.load(code_values + tl.where((flat & 1) == 0, octets >> 4, octets & 15))

        run = (first_col + tl.arange(0, COLS // RUN) * RUN)[None, :]
        has_run = has_row & (run < WIDTH)
        if row_starts is None:
            block = (row * WIDTH + run) // BLOCK_SIZE
            index = block
        else:
            start = tl.load(row_starts + row, mask=has_row, other=0)
            block = (start + run) // BLOCK_SIZE
            index = row * scales_per_row + block - start // BLOCK_SIZE
        floats = weight.to(tl.pointer_type(tl.float32))
        if scale_values is None:
            scales = read(floats + scales_at // 4 + index, has_run)
        else:
            code = tl.load(weight + scales_at + index, mask=has_run, other=0).to(tl.int32)
            nested = read(floats + nested_at // 4 + block // _NESTED, has_run)
            scales = tl.load(scale_values + code) * nested + tl.load(floats + offset_at // 4)
            scales = tl.where(has_run, scales, 0.0)
        if RUN > 1:
            runs = tl.reshape(values, (ROWS, COLS // RUN, RUN)) * scales[:, :, None]
            values = tl.reshape(runs, (ROWS, COLS))
        else:
            values = values * scales
    return values


@triton.jit
def decode(
    buffer, stride, first_row, a, first_a_row, b, scale, first_rank,
    weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
    scales_at, nested_at, offset_at, scales_per_row,
    WIDTH: tl.constexpr, ENCODING: tl.constexpr, BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """Write `W` from `first_row` on, `s B` among the `RANKS` columns beside it, and `A` below.

    Zeros stand beside `B`, and for a factor that is None.
    """
    rows, first_col = span(tl.program_id(0), ROWS), tl.program_id(1) * COLS
    row, col = rows[:, None], (first_col + tl.arange(0, COLS))[None, :]
    own_rows = buffer + (first_row + row) * stride
    if weight is not None:
        values = _tile(
            weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
            scales_at, nested_at, offset_at, scales_per_row, rows, first_col,
            WIDTH, ENCODING, BLOCK_SIZE, RUN, ROWS, COLS,
        )  # fmt: skip
        write(own_rows + col, values, (row < height) & (col < WIDTH))
    if tl.program_id(1) == 0:
        for first in range(0, RANKS, _STEP):
            beside = (first + tl.arange(0, _STEP))[None, :]
            of_b = tl.zeros((ROWS, _STEP), tl.float32)
            if b is not None:
                own = beside - first_rank
                of_b = scale * read(
                    b + row * RANK + own, (row < height) & (own >= 0) & (own < RANK)
                )
            write(own_rows + WIDTH + beside, of_b, (row < height) & (beside < RANKS))
    if tl.program_id(0) == 0:
        for first in range(0, RANK, _STEP):
            below = (first + tl.arange(0, _STEP)).to(tl.int64)[:, None]
            in_a = (below < RANK) & (col < WIDTH)
            of_a = tl.zeros((_STEP, COLS), tl.float32)
            if a is not None:
                of_a = read(a + below * WIDTH + col, in_a)
            write(buffer + (first_a_row + below) * stride + col, of_a, in_a)


@triton.jit(do_not_specialize=["tokens"])
def decode_and_multiply(
    result, result_stride, x, x_stride, tokens, h, b, scale, bias,
    weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
    scales_at, nested_at, offset_at, scales_per_row,
    WIDTH: tl.constexpr, ENCODING: tl.constexpr, BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr,
    RANK: tl.constexpr, DTYPE: tl.constexpr, IS_BACKWARD: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """`x W^T + s h B^T + bias`, or backward `x W`, for up to `TOKENS` rows of `DEPTH` values."""
    token = tl.arange(0, TOKENS).to(tl.int64)[:, None]
    outputs = span(tl.program_id(0), OUTPUTS)
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(0, DEPTH, INPUTS):
        inputs = first + tl.arange(0, INPUTS)
        inside = (token < tokens) & (inputs[None, :] < DEPTH)
        left = rounded(read(x + token * x_stride + inputs[None, :], inside), DTYPE)
        if IS_BACKWARD:
            right = rounded(_tile(
                weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
                scales_at, nested_at, offset_at, scales_per_row,
                inputs.to(tl.int64), tl.program_id(0) * OUTPUTS,
                WIDTH, ENCODING, BLOCK_SIZE, RUN, INPUTS, OUTPUTS,
            ), DTYPE)  # fmt: skip
        else:
            right = tl.trans(rounded(_tile(
                weight, code_values, scale_values, row_starts, height, row_stride, col_stride,
                scales_at, nested_at, offset_at, scales_per_row, outputs, first,
                WIDTH, ENCODING, BLOCK_SIZE, RUN, OUTPUTS, INPUTS,
            ), DTYPE))  # fmt: skip
        total = tl.dot(left, right, total, input_precision="ieee")

    output = outputs[None, :]
    has_output = output < (WIDTH if IS_BACKWARD else height)
    if b is not None:
        through = tl.zeros((TOKENS, OUTPUTS), tl.float32)
        for first in range(0, RANK, _STEP):
            ranks = first + tl.arange(0, _STEP)
            of_h = read(
                h + token * RANK + ranks[None, :], (token < tokens) & (ranks[None, :] < RANK)
            )
            of_b = read(b + output * RANK + ranks[:, None], has_output & (ranks[:, None] < RANK))
            through = tl.dot(of_h, of_b, through, input_precision="ieee")
        total += scale * through
    if bias is not None:
        total += read(bias + output, has_output)
    places, in_result = result + token * result_stride + output, (token < tokens) & has_output
    if ACCUMULATE:
        total += read(places, in_result)
    write(places, total, in_result)
