"""Quantize a weight, in native code where that can."""

import torch
from torch import Tensor

from lorapass.runtime.kernels.cpu.operations import Operations
from lorapass.runtime.kernels.select import operations_for
from lorapass.runtime.quant.format import WeightFormat
from lorapass.runtime.quant.four_bit import FourBit


def quantize(weight: Tensor, format: WeightFormat) -> Tensor:
    """The same bytes as `format.encode` gives for a whole `[out, in]` weight, but sooner."""
    weight = weight.detach().contiguous()
    if weight.dtype == torch.float64:
        weight = weight.float()
    operations = operations_for(weight.device) if weight.is_cpu else None
    if isinstance(format, FourBit) and isinstance(operations, Operations):
        return format.store(*operations.quantize(weight, format.code_table(), format.block_size))
    return format.encode(weight)
