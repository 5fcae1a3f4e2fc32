"""Launch the programs that read a stored weight."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from lorapass.runtime.codes import code_table, scale_table
from lorapass.runtime.formats import WeightFormat, ceil_div, row_starts
from lorapass.runtime.host import constant_on
from lorapass.runtime.kernels.gpu.launching import launch, power_of_two, rows_of
from lorapass.runtime.kernels.gpu.programs import linear
from lorapass.runtime.kernels.interface import Part

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# The smallest block. Where it divides all rows, this many columns share a scale and whole bytes.
_RUN = 32
_DECODED_ROWS, _DECODED_COLS = 16, 256
# A fused product's tile. Few outputs give a short batch enough programs to fill a GPU.
_FEWEST_TOKENS, _OUTPUTS, _INPUT_BYTES = 16, 32, 256
_NO_WEIGHT = WeightFormat("none", 0, 0)


def decode_into(
    buffer: Tensor, part: Part, first_row: int, first_rank: int, ranks: int, has_weight: bool
) -> None:
    """Fill one part's share of `[[W, s B], [A, unset]]`, or without `W` and `A`, of `[s B]`."""
    height, width = part.format.rows, part.format.cols if has_weight else 0
    a, b = (t if t is not None and t.numel() else None for t in (part.a, part.b))
    if height and width:
        weight = _weight_arguments(part)
    else:
        weight = (None, None, None, None, height, 0, 0, 0, 0, 0, 0, width, *_layout(_NO_WEIGHT)[5:])
    grid = max(ceil_div(height, _DECODED_ROWS), 1), max(ceil_div(width, _DECODED_COLS), 1)
    launch(
        linear.decode, grid, *rows_of(buffer), first_row,
        a if width else None, len(buffer) - ranks + first_rank, b, float(part.scale), first_rank,
        *weight, _DECODED_ROWS, _DECODED_COLS, part.rank, ranks,
        enable_fp_fusion=False,  # The format says how a scale is rounded.
    )  # fmt: skip


def multiply_fused(
    result: Tensor,
    x: Tensor,
    part: Part,
    h: Tensor | None,
    arithmetic: torch.dtype,
    is_backward: bool,
    accumulate: bool,
) -> None:
    """`x W^T + s h B^T + bias`, or backward `x W`, with no decoded weight in memory."""
    tokens, depth = x.shape
    b, bias = (None, None) if is_backward else (part.b, part.bias)
    launch(
        linear.decode_and_multiply, (ceil_div(result.shape[1], _OUTPUTS),),
        *rows_of(result), *rows_of(x), tokens,
        None if b is None or h is None else h.contiguous(), b, float(part.scale), bias,
        *_weight_arguments(part),
        max(power_of_two(tokens), _FEWEST_TOKENS), _OUTPUTS, _INPUT_BYTES // arithmetic.itemsize,
        depth, 0 if b is None else part.rank, _DTYPES[arithmetic], is_backward, accumulate,
        enable_fp_fusion=False, num_stages=2,
    )  # fmt: skip


def _weight_arguments(part: Part) -> tuple[Any, ...]:
    weight, format = part.weight, part.format
    if not format.is_quantized:
        if weight.shape != (format.rows, format.cols):
            raise ValueError(f"a weight of shape {list(weight.shape)} is not {format}")
        return weight, None, None, None, format.rows, *weight.stride(), *_layout(format)
    if weight.dtype != torch.uint8 or weight.shape != (format.sections.end,):
        raise ValueError(f"a {weight.dtype} weight of shape {list(weight.shape)} is not {format}")
    return weight, *_tables(format, weight.device), format.rows, 0, 0, *_layout(format)


@functools.cache
def _tables(format: WeightFormat, device: torch.device) -> tuple[Tensor | None, ...]:
    return (
        None if format.quant == "int8" else constant_on(device, code_table, format.quant),
        constant_on(device, scale_table) if format.double_quant else None,
        None if format.window is None else constant_on(device, row_starts, format),
    )


@functools.cache
def _layout(format: WeightFormat) -> tuple[int, ...]:
    """The programs' arguments from `scales_at` to `RUN`."""
    if not format.is_quantized:
        return 0, 0, 0, 0, format.cols, linear.DENSE.value, 1, 1
    window, at = format.window, format.sections
    edges = (format.cols,) if window is None else (format.cols, window.whole_cols, window.first_col)
    run = 1 if any(edge % _RUN for edge in edges) else _RUN
    encoding = linear.INT8 if format.quant == "int8" else linear.FOUR_BIT
    per_row = 0 if window is None else format.scales_per_row
    return (
        at.scales, at.nested, at.end - 4, per_row, format.cols, encoding.value, format.block_size,
        run,
    )  # fmt: skip
