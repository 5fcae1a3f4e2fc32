"""Start a Triton program."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Tiling(NamedTuple):
    """A program's block of a matrix of 16-bit values, and Triton's options for it."""

    rows: int
    cols: int
    warps: int = 4
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def launch(
    program: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **named: Any
) -> None:
    """Run a Triton program on the current stream of `device`, which need not be the current GPU."""
    if not all(grid):
        return
    if device.type == "cpu" or device.index == torch.cuda.current_device():
        program[grid](*arguments, **named)
        return
    with torch.cuda.device(device):
        program[grid](*arguments, **named)


def rows_of(matrix: Tensor | None) -> tuple[Any, int]:
    """A matrix whose rows are contiguous, as a program takes it."""
    if matrix is None:
        return None, 0
    row_stride, col_stride = strides = matrix.stride()
    if col_stride != 1 and matrix.shape[1] > 1:
        raise ValueError(f"a matrix's rows must be contiguous, not of strides {strides}")
    return matrix, row_stride


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
