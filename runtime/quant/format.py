"""How a frozen weight is stored.

A quantized weight is one uint8 tensor, so that no `.to(dtype)` can round its scales. Its sections,
each as bitsandbytes lays it out:

    codes    4-bit: two per byte, the first in the high half. int8: one signed byte each.
    scales   one per block: fp32, or under double quantization a byte that indexes `scale_table()`
    nested   double quantization only: an fp32 scale per 256 blocks, then the fp32 offset

Blocks run over the flattened `[out, in]` matrix, so they cross rows. In fp32, with no fused
multiply-add:

    scale = scales[block]     or     scale_table[scales[block]] * nested[block // 256] + offset
    value = code_table[code] * scale     or, for int8,     code * scale
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.sharding import Window

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES)
BLOCKS_PER_NESTED_SCALE = 256
_SECTION_ALIGNMENT = 16


class Sections(NamedTuple):
    """Byte offsets in the stored tensor. Codes start at 0."""

    scales: int
    nested: int
    end: int


@dataclass(frozen=True)
class WeightFormat:
    """The format of a `[rows, cols]` weight. With `quant="none"` it is a plain float tensor.

    A shard has a `window`. Its codes are those of its own matrix, flattened. Its blocks are those
    of the whole matrix: each row stores `scales_per_row` scales, from the block that holds its
    first element on, and the nested section is whole.
    """

    quant: str
    rows: int
    cols: int
    block_size: int = 64
    double_quant: bool = False
    window: Window | None = None

    @property
    def is_quantized(self) -> bool:
        return self.quant != "none"

    @property
    def code_bytes(self) -> int:
        count = self.rows * self.cols
        return count if self.quant == "int8" else ceil_div(count, 2)

    @property
    def whole_blocks(self) -> int:
        rows, cols = self.window[:2] if self.window else (self.rows, self.cols)
        return ceil_div(rows * cols, self.block_size)

    @functools.cached_property
    def scales_per_row(self) -> int:
        """For a shard: the most blocks that one of its rows touches."""
        lead = int((row_starts(self) % self.block_size).max()) if self.rows else 0
        return ceil_div(lead + self.cols, self.block_size)

    @property
    def scale_count(self) -> int:
        return self.rows * self.scales_per_row if self.window else self.whole_blocks

    @functools.cached_property
    def sections(self) -> Sections:
        scales = _aligned(self.code_bytes)
        if not self.double_quant:
            end = scales + 4 * self.scale_count
            return Sections(scales, end, end)
        nested = _aligned(scales + self.scale_count)
        nested_count = ceil_div(self.whole_blocks, BLOCKS_PER_NESTED_SCALE)
        return Sections(scales, nested, nested + 4 * (nested_count + 1))

    def split(self, stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the codes, the scales and the nested section."""
        at = self.sections
        codes = stored[: self.code_bytes].view(torch.int8 if self.quant == "int8" else torch.uint8)
        nested = stored[at.nested : at.end].view(torch.float32)
        if self.double_quant:
            return codes, stored[at.scales : at.scales + self.scale_count], nested
        return codes, stored[at.scales : at.nested].view(torch.float32), nested


@functools.cache
def row_starts(format: WeightFormat) -> Tensor:
    """Where each row starts in the flattened whole matrix, as int64."""
    if format.window is None:
        return torch.arange(format.rows, device="cpu") * format.cols
    rows = [row for start, stop in format.window.row_ranges for row in range(start, stop)]
    starts = torch.tensor(rows, dtype=torch.int64, device="cpu") * format.window.whole_cols
    return starts + format.window.first_col


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _aligned(offset: int) -> int:
    return ceil_div(offset, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT
