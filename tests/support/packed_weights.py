"""Random weights as each format's files hold them, and their values by the format's own account."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from lorapass.runtime.core.sharding import Window
from lorapass.runtime.quant.int4 import Awq, CompressedInt4, Gptq
from lorapass.runtime.quant.packed import Packed
from lorapass.runtime.quant.registry import format_class

# Where a block's fp16 scales lie, and a size that gives weights near 1.
_GGML_SCALES = {
    "q4_0": ([0], 0.2), "q5_0": ([0], 0.1), "q8_0": ([0], 0.01), "q4_k": ([0, 2], 0.004),
    "q5_k": ([0, 2], 0.002), "q6_k": ([208], 0.001), "mxfp4": ([], 0),
}  # fmt: skip
_INT4 = {
    "gptq": {},
    "gptq_v2_by_channel": {"group_size": -1},
    "gptq_act_order": {"group_size": 32, "act_order": True},
    "awq": {"group_size": 64},
    "awq_odd_groups": {"group_size": 24},
    "compressed_symmetric": {"dtype": torch.bfloat16, "symmetric": True},
    "compressed_fp32": {"group_size": 32, "dtype": torch.float32},
    "compressed_act_order": {"dtype": torch.bfloat16, "act_order": True},
}
KINDS = (*_GGML_SCALES, *_INT4)


class Sample(NamedTuple):
    packed: Packed
    values: torch.Tensor


def col_unit(kind):
    """What the width of a whole weight must be a multiple of."""
    return 8 if kind in _INT4 else 256 if kind.endswith("_k") else 32


def sample(kind, rows, cols, seed=0):
    random = np.random.default_rng(seed)
    if kind in _INT4:
        return _int4(kind, rows, cols, random, **_INT4[kind])
    gguf, blocks = _gguf(), ggml_blocks(kind, rows, cols, random)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])
    packed = format_class(kind)(rows, cols).from_blocks(torch.from_numpy(blocks))
    return Sample(packed, torch.from_numpy(values))


def random_piece(rng, kind, rows, cols, col_step=1):
    """A weight of any shape: whole, or a shard whose first column is a multiple of `col_step`."""
    unit, seed = col_unit(kind), rng.getrandbits(32)
    if cols % unit == 0 and rng.random() < 0.4:
        return sample(kind, rows, cols, seed)
    first = rng.choice([288, col_step * rng.randrange(300 // col_step)])
    width = -(-(first + cols) // unit) * unit
    (whole, stored), values = sample(kind, rows + 2, width, seed)
    shard = whole.shard(Window(rows + 2, width, ((1, 2), (3, rows + 2)), first), cols)
    values = torch.cat([values[1:2], values[3:]])[:, first : first + cols]
    return Sample(Packed(shard, shard.cut_from(stored)), values)


def ggml_blocks(kind, rows, cols, random):
    gguf = _gguf()
    size, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]]
    blocks = random.integers(0, 256, (rows, cols // size, width), dtype=np.uint8)
    places, scale = _GGML_SCALES[kind]
    for place in places:
        scales = random.normal(0, scale, (rows, cols // size, 1)).astype(np.float16)
        blocks[..., place : place + 2] = scales.view(np.uint8)
    if kind == "mxfp4":
        blocks[..., 0] = blocks[..., 0] % 4 + 123
    return blocks.reshape(rows, -1)


def in_words(codes, order=range(8)):
    """Eight codes of a row in each int32. The one at `order[i]` takes bits `4 i` and up."""
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).astype(np.uint32)
    words = sum(codes[:, source::8] << 4 * place for place, source in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def _gguf():
    """tests/gpu also runs in a source tree whose requirements are not all installed."""
    return pytest.importorskip("gguf")


def _int4(
    kind, rows, cols, random, group_size=128, dtype=torch.float16, act_order=False, symmetric=False
):
    g_idx = np.arange(cols) // (cols if group_size == -1 else group_size)
    shape = (rows, g_idx[-1] + 1)
    g_idx = torch.from_numpy(random.permutation(g_idx) if act_order else g_idx).int()
    codes = random.integers(0, 16, (rows, cols))
    zeros = np.full(shape, 8) if symmetric else random.integers(0, 16, shape)
    scales = torch.from_numpy(random.uniform(0.02, 0.3, shape)).to(dtype)
    steps = torch.from_numpy(codes) - torch.from_numpy(zeros)[:, g_idx]
    values = (steps.to(dtype) * scales[:, g_idx]).float()
    described = (rows, cols, group_size, dtype, g_idx)
    if kind.startswith("gptq"):
        is_v2 = "v2" in kind
        qzeros = in_words(zeros.T) - (0 if is_v2 else 0x11111111)
        tensors = (in_words(codes).T.contiguous(), qzeros, scales.T.contiguous(), g_idx, is_v2)
        return Sample(Gptq.describe(*described).from_tensors(*tensors), values)
    if kind.startswith("awq"):
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = (in_words(codes.T, order), in_words(zeros.T, order), scales.T.contiguous())
        return Sample(Awq.describe(*described).from_tensors(*tensors), values)
    zero_point = None if symmetric else in_words(zeros.T).T.contiguous()
    tensors = (in_words(codes), scales, zero_point, g_idx if act_order else None)
    return Sample(CompressedInt4.describe(*described).from_tensors(*tensors), values)
