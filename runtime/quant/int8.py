"""int8: a signed byte for each weight, with each block's largest magnitude at 127."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorapass.runtime.quant.blockwise import Blockwise

_LARGEST_CODE = 127


@dataclass(frozen=True)
class Int8(Blockwise):
    """A code stands for itself. Its scales stay in fp32."""

    quant = "int8"
    bits = 8
    code_dtype = torch.int8

    @classmethod
    def with_options(cls, rows: int, cols: int, block_size: int, double_quant: bool) -> Self:
        return cls(rows, cols, block_size)

    def encode_blocks(self, blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
        # Given a plain number, a GPU would multiply by its reciprocal.
        scales = blocks.abs().amax(1) / blocks.new_full((), _LARGEST_CODE)
        codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]).round_()
        return codes.flatten()[:count].to(torch.int8), scales

    def values_of(self, codes: Tensor) -> Tensor:
        return codes.float()
