"""Quantize a weight, in native code where that can."""

import torch
from torch import Tensor

from lorapass.runtime.kernels import Operations, operations_for
from lorapass.runtime.quant.codes import code_table, encode, encode_scales
from lorapass.runtime.quant.format import WeightFormat
from lorapass.runtime.quant.quantization import join_sections


def quantize(weight: Tensor, format: WeightFormat) -> Tensor:
    """The stored form of a whole `[out, in]` weight, on its device."""
    weight = weight.detach().contiguous()
    if weight.dtype == torch.float64:
        weight = weight.float()
    codes, scales = _encode(weight, format)
    if format.quant == "int8" or not format.double_quant:
        return join_sections(format, codes, scales)
    return join_sections(format, codes, *encode_scales(scales))


def _encode(weight: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    operations = operations_for(weight.device) if weight.is_cpu else None
    if format.quant != "int8" and isinstance(operations, Operations):
        return operations.quantize(weight, code_table(format.quant), format.block_size)
    return encode(weight, format.quant, format.block_size)
