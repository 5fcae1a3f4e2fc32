"""Quantize, decode and shard frozen weights, in the formats of `formats.py`."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.core.sharding import Window
from lorapass.runtime.memory.host_copies import constant_on
from lorapass.runtime.quant.codes import code_table, scale_table
from lorapass.runtime.quant.format import BLOCKS_PER_NESTED_SCALE, WeightFormat, row_starts


def dequantize(stored: Tensor, format: WeightFormat) -> Tensor:
    """The `[rows, cols]` fp32 values of a stored weight."""
    if not format.is_quantized:
        return stored.float()
    codes, scales, nested = format.split(stored)
    values, device = _unpack(codes, format), stored.device
    if format.quant == "int8":
        values = values.float()
    else:
        values = constant_on(device, code_table, format.quant)[values.int()]
    if format.double_quant:
        groups = _scale_blocks(format, device) // BLOCKS_PER_NESTED_SCALE
        scales = constant_on(device, scale_table)[scales.int()] * nested[groups] + nested[-1]
    if format.window is None:
        spread = scales.repeat_interleave(format.block_size)[: values.numel()]
        return values.mul_(spread.view_as(values))
    lead = constant_on(device, row_starts, format)[:, None] % format.block_size
    blocks = (lead + torch.arange(format.cols, device=device)) // format.block_size
    return values.mul_(scales.view(format.rows, format.scales_per_row).gather(1, blocks))


def shard_format(whole: WeightFormat, window: Window, cols: int) -> WeightFormat:
    """The format of the `cols` columns of `whole` that `window` selects."""
    rows = sum(stop - start for start, stop in window.row_ranges)
    return dataclasses.replace(whole, rows=rows, cols=cols, window=window)


def take_shard(stored: Tensor, whole: WeightFormat, shard: WeightFormat) -> Tensor:
    """Copy a shard out of a whole stored weight. It decodes to the very same values."""
    assert shard.window is not None
    rows = constant_on(stored.device, row_starts, shard) // whole.cols
    columns = slice(shard.window.first_col, shard.window.first_col + shard.cols)
    if not whole.is_quantized:
        return stored[rows, columns].contiguous()
    codes, scales, nested = whole.split(stored)
    kept = _unpack(codes, whole)[rows, columns].flatten()
    if whole.quant != "int8":
        pairs = F.pad(kept, (0, kept.numel() % 2)).view(-1, 2)
        kept = pairs[:, 0] << 4 | pairs[:, 1]
    return join_sections(shard, kept, scales[_scale_blocks(shard, stored.device)], nested)


def join_sections(format: WeightFormat, *sections: Tensor) -> Tensor:
    stored = torch.zeros(format.sections.end, dtype=torch.uint8, device=sections[0].device)
    for view, section in zip(format.split(stored), sections, strict=False):
        view.copy_(section.flatten())
    return stored


def _unpack(codes: Tensor, format: WeightFormat) -> Tensor:
    if format.quant != "int8":
        codes = torch.stack([codes >> 4, codes & 15], dim=1).flatten()
    return codes[: format.rows * format.cols].view(format.rows, format.cols)


def _scale_blocks(format: WeightFormat, device: torch.device) -> Tensor:
    """For each stored scale, its block's number in the whole matrix."""
    if format.window is None:
        return torch.arange(format.scale_count, device=device)
    first = constant_on(device, row_starts, format)[:, None] // format.block_size
    blocks = first + torch.arange(format.scales_per_row, device=device)
    return blocks.flatten().clamp_max(format.whole_blocks - 1)
