"""Start a Triton program."""

from typing import Any

import torch
from torch import Tensor


def launch(program: Any, grid: tuple[int, ...], result: Any, *others: Any, **named: Any) -> None:
    """On the current stream of the GPU that holds `result`, which need not be the current GPU."""
    if not all(grid):
        return
    if result.is_cpu or result.device.index == torch.cuda.current_device():
        program[grid](result, *others, **named)
        return
    with torch.cuda.device(result.device):
        program[grid](result, *others, **named)


def rows_of(matrix: Tensor | None) -> tuple[Tensor | None, int]:
    """A matrix whose rows are contiguous, as a program takes it."""
    if matrix is None:
        return None, 0
    if matrix.shape[1] > 1 and matrix.stride(1) != 1:
        raise ValueError(f"a matrix's rows must be contiguous, not of strides {matrix.stride()}")
    return matrix, matrix.stride(0)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
