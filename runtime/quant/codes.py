"""What the codes of a quantized weight stand for, and the choice of a code for each value.

The tables and each rounding are those of bitsandbytes on a CPU, so that every device gives the same
bytes, with or without that library.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.quant.format import BLOCKS_PER_NESTED_SCALE

# Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_MAGNITUDES = (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)
_SCALE_DECADES = 7
_SCALE_GRID_STEPS = 2**16 - 1
_SMALLEST_SCALE = 1e-38
_INT8_MAX = 127
# Bounds the fp32 copies that quantizing a weight makes.
_VALUES_AT_ONCE = 2**24


@functools.cache
def code_table(quant: str) -> Tensor:
    """The 16 fp32 values that a 4-bit code stands for."""
    if quant == "nf4":
        return _floats(_NF4)
    magnitudes = _floats(_FP4_MAGNITUDES) / max(_FP4_MAGNITUDES)
    return torch.cat([magnitudes, 0 - magnitudes])


@functools.cache
def scale_table() -> Tensor:
    """The 256 fp32 values that a doubly quantized scale stands for.

    Besides 0 and 1, each decade has twice as many evenly spaced values as the one below it.
    """
    values = [_floats((0.0, 1.0))]
    for decade in range(_SCALE_DECADES):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        centres = _midpoints(edges) * 10 ** (decade + 1 - _SCALE_DECADES)
        values += [centres, -centres]
    return torch.cat(values).sort().values


def encode(weight: Tensor, quant: str, block_size: int) -> tuple[Tensor, Tensor]:
    """The packed codes and each block's fp32 scale, on the device of `weight`."""
    chunks = weight.flatten().split(_VALUES_AT_ONCE)
    if quant == "int8":
        encoded = [_encode_int8(chunk, block_size) for chunk in chunks]
    else:
        encoded = [_encode_4bit(chunk, quant, block_size) for chunk in chunks]
    codes, scales = zip(*encoded, strict=True)
    return torch.cat(codes), torch.cat(scales)


def encode_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Double quantization: a byte for each scale, and the nested section."""
    scales = scales.cpu()  # A GPU would sum the mean in another order.
    offset = scales.mean()
    blocks = _blocks(scales - offset, BLOCKS_PER_NESTED_SCALE)
    tops = blocks.abs().amax(1, keepdim=True)
    scaled = (blocks * tops.reciprocal()).nan_to_num_(-1).clamp_(-1, 1)
    # A value moves to the nearest point of an even grid, and that to the nearest of the table.
    places = ((scaled + 1) * 0.5 * _SCALE_GRID_STEPS + 0.5).int()
    codes = _codes_on_grid()[places.flatten()[: len(scales)]]
    return codes, torch.cat([tops.flatten(), offset[None]])


def _encode_4bit(values: Tensor, quant: str, block_size: int) -> tuple[Tensor, Tensor]:
    blocks = _blocks(values, block_size)
    tops = blocks.abs().amax(1)
    divisors = tops.clamp_min(_SMALLEST_SCALE)
    scaled = blocks * divisors.reciprocal()[:, None]
    if len(values) % block_size:  # A last, partial block is divided, and keeps its divisor.
        scaled[-1], tops[-1] = blocks[-1] / divisors[-1], divisors[-1]
    ascending, order = code_table(quant).sort(stable=True)
    ranks = torch.bucketize(scaled, _midpoints(ascending).to(values.device), out_int32=True)
    codes = order.to(values.device, torch.uint8)[ranks.view(-1, 2)[: (len(values) + 1) // 2]]
    return codes[:, 0] << 4 | codes[:, 1], tops


def _encode_int8(values: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    blocks = _blocks(values, block_size)
    # Given a plain number, a GPU would multiply by its reciprocal.
    scales = blocks.abs().amax(1) / blocks.new_full((), _INT8_MAX)
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]).round_()
    return codes.flatten()[: len(values)].to(torch.int8), scales


@functools.cache
def _codes_on_grid() -> Tensor:
    steps = torch.arange(_SCALE_GRID_STEPS + 1, dtype=torch.float32, device="cpu")
    grid = 2 * steps / _SCALE_GRID_STEPS - 1
    return torch.bucketize(grid, _midpoints(scale_table())).to(torch.uint8)


def _blocks(values: Tensor, size: int) -> Tensor:
    return F.pad(values.float(), (0, -len(values) % size)).view(-1, size)


def _midpoints(values: Tensor) -> Tensor:
    return (values[:-1] + values[1:]) / 2


def _floats(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")
