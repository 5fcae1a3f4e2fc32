"""Quantize, decode and shard frozen weights, in the formats of `formats.py`."""

import dataclasses
import functools
import logging
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.formats import BLOCKS_PER_NESTED_SCALE, WeightFormat, Window, row_starts

_INT8_MAX = 127


@functools.cache
def _bitsandbytes() -> ModuleType:
    # Its import warns about an optional inference kernel that lorapass never calls.
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        import bitsandbytes.functional
    finally:
        logger.setLevel(level)
    return bitsandbytes.functional


@functools.cache
def code_table(quant: str) -> Tensor:
    """The 16 fp32 values that a 4-bit code stands for."""
    return _bitsandbytes().get_4bit_type(quant, device="cpu").float()


@functools.cache
def scale_table() -> Tensor:
    """The 256 fp32 values that a doubly quantized scale stands for."""
    return _bitsandbytes().create_dynamic_map()


def quantize(weight: Tensor, format: WeightFormat) -> Tensor:
    """The stored form of a whole `[out, in]` weight."""
    weight = weight.detach().contiguous()
    if weight.dtype == torch.float64:
        weight = weight.float()
    if format.quant == "int8":
        return join_sections(format, *_quantize_int8(weight, format.block_size))
    codes, scales = _quantize_4bit(weight, format)
    if not format.double_quant:
        return join_sections(format, codes, scales)
    offset = scales.mean()
    scale_codes, state = _bitsandbytes().quantize_blockwise(
        scales - offset, scale_table().to(scales.device), blocksize=BLOCKS_PER_NESTED_SCALE
    )
    return join_sections(format, codes, scale_codes, torch.cat([state.absmax, offset[None]]))


def dequantize(stored: Tensor, format: WeightFormat) -> Tensor:
    """The `[rows, cols]` fp32 values of a stored weight."""
    if not format.is_quantized:
        return stored.float()
    codes, scales, nested = format.split(stored)
    values = _unpack(codes, format)
    if format.quant == "int8":
        values = values.float()
    else:
        values = code_table(format.quant).to(stored.device)[values.int()]
    if format.double_quant:
        groups = _scale_blocks(format).to(stored.device) // BLOCKS_PER_NESTED_SCALE
        scales = scale_table().to(stored.device)[scales.int()] * nested[groups] + nested[-1]
    if format.window is None:
        spread = scales.repeat_interleave(format.block_size)[: values.numel()]
        return values.mul_(spread.view_as(values))
    lead = row_starts(format)[:, None] % format.block_size
    blocks = (lead + torch.arange(format.cols)) // format.block_size
    by_row = scales.view(format.rows, format.scales_per_row)
    return values.mul_(by_row.gather(1, blocks.to(stored.device)))


def shard_format(whole: WeightFormat, window: Window, cols: int) -> WeightFormat:
    """The format of the `cols` columns of `whole` that `window` selects."""
    rows = sum(stop - start for start, stop in window.row_ranges)
    return dataclasses.replace(whole, rows=rows, cols=cols, window=window)


def take_shard(stored: Tensor, whole: WeightFormat, shard: WeightFormat) -> Tensor:
    """Copy a shard out of a whole stored weight. It decodes to the very same values."""
    assert shard.window is not None
    rows = row_starts(shard) // whole.cols
    columns = slice(shard.window.first_col, shard.window.first_col + shard.cols)
    if not whole.is_quantized:
        return stored[rows, columns].contiguous()
    codes, scales, nested = whole.split(stored)
    kept = _unpack(codes, whole)[rows, columns].flatten()
    if whole.quant != "int8":
        pairs = F.pad(kept, (0, kept.numel() % 2)).view(-1, 2)
        kept = pairs[:, 0] << 4 | pairs[:, 1]
    return join_sections(shard, kept, scales[_scale_blocks(shard)], nested)


def _quantize_4bit(weight: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    # The kernels import this module.
    from lorapass.runtime.kernels import operations_for

    if weight.is_cpu and (operations := operations_for(weight.device)) is not None:
        return operations.quantize(weight, code_table(format.quant), format.block_size)
    codes, state = _bitsandbytes().quantize_4bit(
        weight, blocksize=format.block_size, quant_type=format.quant
    )
    return codes, state.absmax


def _quantize_int8(weight: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    flat = weight.flatten().float()
    blocks = F.pad(flat, (0, -flat.numel() % block_size)).view(-1, block_size)
    scales = blocks.abs().amax(1) / _INT8_MAX
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]).round_()
    return codes.flatten()[: flat.numel()].to(torch.int8), scales


def join_sections(format: WeightFormat, *sections: Tensor) -> Tensor:
    stored = torch.zeros(format.sections.end, dtype=torch.uint8, device=sections[0].device)
    for view, section in zip(format.split(stored), sections, strict=False):
        view.copy_(section.flatten())
    return stored


def _unpack(codes: Tensor, format: WeightFormat) -> Tensor:
    if format.quant != "int8":
        codes = torch.stack([codes >> 4, codes & 15], dim=1).flatten()
    return codes[: format.rows * format.cols].view(format.rows, format.cols)


def _scale_blocks(format: WeightFormat) -> Tensor:
    """For each stored scale, its block's number in the whole matrix."""
    if format.window is None:
        return torch.arange(format.scale_count)
    first = row_starts(format)[:, None] // format.block_size
    blocks = first + torch.arange(format.scales_per_row)
    return blocks.flatten().clamp_max(format.whole_blocks - 1)
