"""Double quantization: a byte for each block's scale, rounded as bitsandbytes does on a CPU."""

import functools

import torch
from torch import Tensor

from lorapass.runtime.quant.rounding import in_blocks, midpoints, table_of

BLOCKS_PER_NESTED_SCALE = 256
_SCALE_DECADES = 7
_SCALE_GRID_STEPS = 2**16 - 1


@functools.cache
def scale_table() -> Tensor:
    """The 256 fp32 values that a doubly quantized scale stands for.

    Besides 0 and 1, each decade has twice as many evenly spaced values as the one below it.
    """
    values = [table_of((0.0, 1.0))]
    for decade in range(_SCALE_DECADES):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        centres = midpoints(edges) * 10 ** (decade + 1 - _SCALE_DECADES)
        values += [centres, -centres]
    return torch.cat(values).sort().values


def encode_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """A byte for each scale, and the nested section."""
    scales = scales.cpu()  # A GPU would sum the mean in another order.
    offset = scales.mean()
    blocks = in_blocks(scales - offset, BLOCKS_PER_NESTED_SCALE)
    tops = blocks.abs().amax(1, keepdim=True)
    scaled = (blocks * tops.reciprocal()).nan_to_num_(-1).clamp_(-1, 1)
    # A value moves to the nearest point of an even grid, and that to the nearest of the table.
    places = ((scaled + 1) * 0.5 * _SCALE_GRID_STEPS + 0.5).int()
    codes = _codes_on_grid()[places.flatten()[: len(scales)]]
    return codes, torch.cat([tops.flatten(), offset[None]])


@functools.cache
def _codes_on_grid() -> Tensor:
    steps = torch.arange(_SCALE_GRID_STEPS + 1, dtype=torch.float32, device="cpu")
    grid = 2 * steps / _SCALE_GRID_STEPS - 1
    return torch.bucketize(grid, midpoints(scale_table())).to(torch.uint8)
