"""Formats with a code for each weight and a scale for each block of them.

The stored tensor's sections, each as bitsandbytes lays it out:

    codes    `bits` for each weight. Of two in a byte, the first is in the high half.
    scales   one per block: fp32, or under double quantization a byte that indexes `scale_table()`
    nested   double quantization only: an fp32 scale per 256 blocks, then the fp32 offset

Blocks run over the flattened `[out, in]` matrix, so they cross rows. In fp32, with no fused
multiply-add:

    scale = scales[block]     or     scale_table[scales[block]] * nested[block // 256] + offset
    value = (what the code stands for) * scale
"""

import abc
import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.memory.host_copies import constant_on
from lorapass.runtime.quant.double_quant import BLOCKS_PER_NESTED_SCALE, encode_scales, scale_table
from lorapass.runtime.quant.format import WeightFormat, row_starts
from lorapass.runtime.quant.rounding import in_blocks

_SECTION_ALIGNMENT = 16
# Bounds the fp32 copies that quantizing a weight makes.
_VALUES_AT_ONCE = 2**24


class Sections(NamedTuple):
    """Byte offsets in the stored tensor. Codes start at 0."""

    scales: int
    nested: int
    end: int


@dataclass(frozen=True)
class Blockwise(WeightFormat):
    """The layout that these formats share. A subclass says what its codes are.

    A shard's codes are those of its own matrix, flattened. Its blocks are those of the whole
    matrix: each row stores `scales_per_row` scales, from the block that holds its first element
    on, and the nested section is whole.
    """

    bits: ClassVar[int]
    code_dtype: ClassVar[torch.dtype]

    block_size: int = 64
    double_quant: bool = False

    @abc.abstractmethod
    def encode_blocks(self, blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The packed codes of the first `count` values in fp32 `blocks`, and each block's scale."""

    @abc.abstractmethod
    def values_of(self, codes: Tensor) -> Tensor:
        """A new fp32 tensor of what unpacked codes stand for, before their scale."""

    def pack(self, codes: Tensor) -> Tensor:
        """A vector with one element for each code, as it is stored."""
        return codes

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`. It may end in padding."""
        return packed

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.sections.end,)

    def encode(self, weight: Tensor) -> Tensor:
        chunks = weight.flatten().split(_VALUES_AT_ONCE)
        encoded = [self.encode_blocks(in_blocks(c, self.block_size), len(c)) for c in chunks]
        codes, scales = zip(*encoded, strict=True)
        return self.store(torch.cat(codes), torch.cat(scales))

    def decode(self, stored: Tensor) -> Tensor:
        codes, scales, nested = self.split(stored)
        values, device = self.values_of(self._matrix_of(codes)), stored.device
        if self.double_quant:
            groups = self._scale_blocks(device) // BLOCKS_PER_NESTED_SCALE
            scales = constant_on(device, scale_table)[scales.int()] * nested[groups] + nested[-1]
        if self.window is None:
            spread = scales.repeat_interleave(self.block_size)[: values.numel()]
            return values.mul_(spread.view_as(values))
        lead = constant_on(device, row_starts, self)[:, None] % self.block_size
        blocks = (lead + torch.arange(self.cols, device=device)) // self.block_size
        return values.mul_(scales.view(self.rows, self.scales_per_row).gather(1, blocks))

    def cut_from(self, whole: Tensor) -> Tensor:
        codes, scales, nested = self.whole.split(whole)
        kept = self.pack(self.crop(self.whole._matrix_of(codes)).flatten())
        return self.join(kept, scales[self._scale_blocks(whole.device)], nested)

    def store(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The stored tensor of packed codes and each block's fp32 scale."""
        return self.join(codes, *(encode_scales(scales) if self.double_quant else [scales]))

    def join(self, *sections: Tensor) -> Tensor:
        """The stored tensor with these sections."""
        stored = torch.zeros(self.sections.end, dtype=torch.uint8, device=sections[0].device)
        for view, section in zip(self.split(stored), sections, strict=False):
            view.copy_(section.flatten())
        return stored

    def split(self, stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the codes, the scales and the nested section."""
        at = self.sections
        codes = stored[: self.code_bytes].view(self.code_dtype)
        nested = stored[at.nested : at.end].view(torch.float32)
        if self.double_quant:
            return codes, stored[at.scales : at.scales + self.scale_count], nested
        return codes, stored[at.scales : at.nested].view(torch.float32), nested

    @functools.cached_property
    def sections(self) -> Sections:
        scales = _aligned(self.code_bytes)
        if not self.double_quant:
            end = scales + 4 * self.scale_count
            return Sections(scales, end, end)
        nested = _aligned(scales + self.scale_count)
        nested_count = ceil_div(self.whole_blocks, BLOCKS_PER_NESTED_SCALE)
        return Sections(scales, nested, nested + 4 * (nested_count + 1))

    @property
    def code_bytes(self) -> int:
        return ceil_div(self.rows * self.cols * self.bits, 8)

    @property
    def whole_blocks(self) -> int:
        """How many blocks the whole matrix has."""
        return ceil_div(self.whole.rows * self.whole.cols, self.block_size)

    @functools.cached_property
    def scales_per_row(self) -> int:
        """For a shard: the most blocks that one of its rows touches."""
        lead = int((row_starts(self) % self.block_size).max()) if self.rows else 0
        return ceil_div(lead + self.cols, self.block_size)

    @property
    def scale_count(self) -> int:
        return self.rows * self.scales_per_row if self.window else self.whole_blocks

    def _matrix_of(self, packed: Tensor) -> Tensor:
        return self.unpack(packed)[: self.rows * self.cols].view(self.rows, self.cols)

    def _scale_blocks(self, device: torch.device) -> Tensor:
        """For each stored scale, its block's number in the whole matrix."""
        if self.window is None:
            return torch.arange(self.scale_count, device=device)
        first = constant_on(device, row_starts, self)[:, None] // self.block_size
        blocks = first + torch.arange(self.scales_per_row, device=device)
        return blocks.flatten().clamp_max(self.whole_blocks - 1)


def _aligned(offset: int) -> int:
    return ceil_div(offset, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT
