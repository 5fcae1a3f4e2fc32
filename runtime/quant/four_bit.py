"""NF4 and FP4: four bits for each weight, which index a table of 16 values.

The tables and each rounding are those of bitsandbytes on a CPU, so that every device gives the same
bytes, with or without that library.
"""

import abc
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.memory.host_copies import constant_on
from lorapass.runtime.quant.blockwise import Blockwise
from lorapass.runtime.quant.rounding import midpoints, table_of

# Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_MAGNITUDES = (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)
_SMALLEST_SCALE = 1e-38


@dataclass(frozen=True)
class FourBit(Blockwise):
    """A 4-bit format. The kernels decode any subclass by its table."""

    bits = 4
    code_dtype = torch.uint8

    @staticmethod
    @abc.abstractmethod
    def code_table() -> Tensor:
        """The 16 fp32 values, from -1 to 1, that the codes stand for."""

    @classmethod
    def with_options(cls, rows: int, cols: int, block_size: int, double_quant: bool) -> Self:
        return cls(rows, cols, block_size, double_quant)

    def encode_blocks(self, blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
        device, tops = blocks.device, blocks.abs().amax(1)
        divisors = tops.clamp_min(_SMALLEST_SCALE)
        scaled = blocks * divisors.reciprocal()[:, None]
        if count % self.block_size:  # A last, partial block is divided, and keeps its divisor.
            scaled[-1], tops[-1] = blocks[-1] / divisors[-1], divisors[-1]
        ascending, order = self.code_table().sort(stable=True)
        nearest = torch.bucketize(scaled, midpoints(ascending).to(device), out_int32=True)
        # An odd count ends in the code of a zero.
        codes = order.to(device, torch.uint8)[nearest.flatten()[: count + count % 2]]
        return self.pack(codes), tops

    def values_of(self, codes: Tensor) -> Tensor:
        return constant_on(codes.device, self.code_table)[codes.int()]

    def pack(self, codes: Tensor) -> Tensor:
        pairs = F.pad(codes, (0, len(codes) % 2)).view(-1, 2)
        return pairs[:, 0] << 4 | pairs[:, 1]

    def unpack(self, packed: Tensor) -> Tensor:
        return torch.stack([packed >> 4, packed & 15], dim=1).flatten()


@dataclass(frozen=True)
class Nf4(FourBit):
    """NormalFloat: values that are equally likely among normally distributed weights."""

    quant = "nf4"

    @staticmethod
    def code_table() -> Tensor:
        return table_of(_NF4)


@dataclass(frozen=True)
class Fp4(FourBit):
    """A float with a sign, two bits of exponent and one of mantissa."""

    quant = "fp4"

    @staticmethod
    def code_table() -> Tensor:
        magnitudes = table_of(_FP4_MAGNITUDES) / max(_FP4_MAGNITUDES)
        return torch.cat([magnitudes, 0 - magnitudes])
