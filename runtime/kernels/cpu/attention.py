"""Native attention: the calls of `csrc/attention/abi.h`."""

import ctypes
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.cpu import abi
from lorapass.runtime.kernels.cpu.dropout import WORD_BITS
from lorapass.runtime.kernels.cpu.family import Family

_PAIRS = "Qqqq"
_TERMS = f"ddddQ{_PAIRS}Q{3 * _PAIRS}QQQ"
ATTENTION_CALL = struct.Struct(f"{abi.LAUNCH}qqqqqqqqdqQqQ{_TERMS}{8 * abi.HEADS}")


class AttentionTensors(NamedTuple):
    """The tensors of one attention call.

    Each is `[batch, heads, tokens, features]`. Query heads share key heads in equal groups.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class Places(NamedTuple):
    """Where packed queries and keys are in a tensor over the unpacked ones. All are int64."""

    query_rows: Tensor
    query_positions: Tensor
    key_positions: Tensor


class ScoreTerms(NamedTuple):
    """What changes the scores and their weights: see `ops/attention/scoring.py`.

    `bias` and its gradient are fp32 `[batch, heads, queries, keys]` with contiguous keys. `kept`
    has a bit for each key, and is over the unpacked tokens if there are `places`. `is_blind` has a
    flag for each range. `sinks` is like a `bias` for one key, and `grad_sinks` gets their gradient
    as a flat `[batch, key_heads, queries, group]`. Both gradients must start as zeros.
    """

    soft_cap: float = 0.0
    hidden_score: float = 0.0
    hidden_gradient: float = 1.0
    kept_factor: float = 1.0
    is_blind: Tensor | None = None
    sinks: Tensor | None = None
    grad_sinks: Tensor | None = None
    bias: Tensor | None = None
    grad_bias: Tensor | None = None
    kept: Tensor | None = None
    places: Places | None = None


_NO_TERMS = ScoreTerms()


class AttentionKernel(Family):
    """Native attention, for one of `abi.PATHS`. It ignores autograd and autocast."""

    def attention(
        self,
        tensors: AttentionTensors,
        normalizers: Tensor,
        scale: float,
        is_causal: bool,
        ranges: Tensor | None,
        grads: AttentionTensors | None = None,
        compute_dtype: torch.dtype = torch.float32,
        terms: ScoreTerms = _NO_TERMS,
    ) -> None:
        """Write the output, and two flat `normalizers` for each query.

        Given `grads`, read both and do the backward.

        `ranges`, from `key_ranges`, is `[batch or 1, queries, 2]`. It overrides `is_causal`.
        The factors of its products are rounded to `compute_dtype`, if this path has that.
        """
        batch, heads, queries, key_width = tensors.query.shape
        _, key_heads, keys, value_width = tensors.value.shape
        group = heads // key_heads if key_heads else 0
        if group * key_heads != heads or key_heads > heads or keys >= 2**31:
            raise ValueError(f"{heads} heads cannot attend to {key_heads} heads of {keys} keys")
        shapes = (
            (batch, heads, queries, key_width),
            (batch, key_heads, keys, key_width),
            (batch, key_heads, keys, value_width),
            (batch, heads, queries, value_width),
        )
        fields: list[int] = []
        for name, tensor, shape in zip(tensors._fields, tensors, shapes, strict=True):
            fields += abi.heads_fields(name, tensor, shape, name == "output")
        for index, (name, shape) in enumerate(zip(tensors._fields, shapes, strict=True)):
            grad = None if grads is None else grads[index]
            fields += abi.heads_fields(f"the gradient of {name}", grad, shape, name != "output")
        ranges_fields = (0, 0)
        if ranges is not None:
            rows = 1 if len(ranges) == 1 else batch
            address = abi.contiguous_address("ranges", ranges, torch.int64, rows, queries, 2)
            ranges_fields = (address, 0 if rows == 1 else queries)
        self._run(
            "attention_forward" if grads is None else "attention_backward", ATTENTION_CALL,
            abi.COMPUTE_DTYPES.get(compute_dtype, abi.COMPUTE_DTYPES[torch.float32]),
            batch, key_heads, group, queries, keys, key_width, value_width, scale, is_causal,
            *ranges_fields,
            abi.floats_address("normalizers", normalizers, 2 * batch * heads * queries),
            *_terms_fields(terms, (batch, heads, queries, keys), ranges), *fields,
        )  # fmt: skip

    def key_ranges(self, mask: Tensor) -> Tensor | None:
        """`[..., 2]`: where each row's run of True starts and ends. None if a row has two runs."""
        address = abi.contiguous_address("mask", mask, torch.bool, *mask.shape)
        ranges = mask.new_empty((*mask.shape[:-1], 2), dtype=torch.int64)
        rows, keys = ranges.numel() // 2, mask.shape[-1]
        arguments = map(ctypes.c_int64, (address, rows, keys, ranges.data_ptr()))
        found = self._library.lorapass_find_ranges(*arguments)
        return ranges if found else None


def _terms_fields(terms: ScoreTerms, shape: tuple[int, ...], ranges: Tensor | None) -> list[float]:
    """A `ScoreTerms`, for scores of this `shape`."""

    def address(name: str, tensor: Tensor | None, dtype: torch.dtype, *sizes: int) -> int:
        return 0 if tensor is None else abi.contiguous_address(name, tensor, dtype, *sizes)

    batch, heads, queries, _ = shape
    lacks_ranges = terms.is_blind is not None and ranges is None
    lacks_sinks = terms.grad_sinks is not None and terms.sinks is None
    if lacks_ranges or lacks_sinks or (terms.grad_bias is not None and terms.bias is None):
        raise ValueError("is_blind needs ranges, and a gradient needs its term")
    rows = 0 if ranges is None else len(ranges)
    address("grad_bias", terms.grad_bias, torch.float32, *shape)
    return [
        terms.soft_cap, terms.hidden_score, terms.hidden_gradient, terms.kept_factor,
        address("is_blind", terms.is_blind, torch.bool, rows, queries),
        *_pairs_fields("sinks", terms.sinks, torch.float32, (batch, heads, queries, 1)),
        address("grad_sinks", terms.grad_sinks, torch.float32, batch * heads * queries),
        *_pairs_fields("bias", terms.bias, torch.float32, shape),
        *_pairs_fields("grad_bias", terms.grad_bias, torch.float32, shape),
        *_kept_fields(terms.kept, terms.places, shape),
    ]  # fmt: skip


def _kept_fields(kept: Tensor | None, places: Places | None, shape: tuple[int, ...]) -> abi.Fields:
    """The `Pairs` of dropout's bits, and the three vectors of `places`."""
    batch, heads, queries, keys = shape
    if kept is None or places is None:
        words = (batch, heads, queries, ceil_div(keys, WORD_BITS))
        return *_pairs_fields("kept", kept, torch.int32, words), 0, 0, 0
    rows, _, length, count = kept.shape
    addresses = []
    limits = (queries, rows), (queries, length), (keys, count * WORD_BITS)
    for name, vector, (size, limit) in zip(places._fields, places, limits, strict=True):
        addresses.append(abi.contiguous_address(name, vector, torch.int64, size))
        if size and not 0 <= int(vector.min()) <= int(vector.max()) < limit:
            raise ValueError(f"{name} must be from 0 to {limit - 1}")
    return *_pairs_fields("kept", kept, torch.int32, (rows, heads, length, count)), *addresses


def _pairs_fields(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]
) -> abi.Fields:
    """A `Pairs`."""
    if tensor is None:
        return (0,) * len(_PAIRS)
    *strides, last_stride = tensor.stride()
    is_strided = last_stride != 1 and shape[-1] > 1 and tensor.numel()
    if tensor.dtype != dtype or tensor.shape != shape or is_strided or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {dtype} of shape {list(shape)} in CPU memory, with contiguous keys"
        )
    return tensor.data_ptr(), *strides
