"""What a kernel offers that runs all experts of a stack at once.

The formulas are those of `interface.py`, for a `KernelArgs` whose weight and adapter have a first
dim for the expert. An expert's dropout mask runs over its own rows, with a key of its own.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lorapass.runtime.kernels.interface import AdapterGrads, KernelArgs
from lorapass.runtime.random.dropout_hash import Mask

# Odd, so that no two experts of a stack share the key of their dropout masks.
EXPERT_KEY_STRIDE = 0x1E3779B97F4A7C15


class SortedRows(NamedTuple):
    """`count` rows in the order of their experts, each expert's up to its entry of `ends`.

    Row `i` is `x[sources[i]]`. Its result, times `factors[i]`, adds to row `targets[i]` of `y`.
    None stands for `i`, or for a factor of 1. Rows behind the last expert's give zeros.
    """

    ends: Tensor
    count: int  # type: ignore[assignment]
    sources: Tensor | None
    targets: Tensor | None
    factors: Tensor | None


class GroupedExperts(Protocol):
    """A kernel's attribute `experts`, if it has one. It never reads `ends` on the host."""

    def forward(
        self,
        x: Tensor,
        stack: KernelArgs,
        rows: SortedRows,
        y: Tensor | None,
        compute_dtype: torch.dtype,
    ) -> Tensor | None:
        """Write the contiguous `y`, if there is one. Return the sorted rows' fp32 `h`."""

    def backward(
        self,
        x: Tensor | None,
        stack: KernelArgs,
        rows: SortedRows,
        grad: Tensor,
        h: Tensor | None,
        grad_x: Tensor | None,
        grad_factors: Tensor | None,
        compute_dtype: torch.dtype,
    ) -> AdapterGrads:
        """Write the contiguous `grad_x`, and with it `grad_factors`. Return the fp32 `dA`, `dB`."""


def mask_of_expert(mask: Mask | None, expert: int) -> Mask | None:
    return mask and mask._replace(key=(mask.key + expert * EXPERT_KEY_STRIDE) % 2**63)
