"""The instructions of `csrc/decoding/abi.h`, and the call that replays them."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.cpu import abi
from lorapass.runtime.kernels.cpu.blas import BlasKernel
from lorapass.runtime.kernels.cpu.family import Family

DIMS = 4
CACHE_WIDTH_UNIT = 32
# The inputs of a linear, and the blocks of its weight, must be multiples of this.
GROUP_SIZE = 64
_RANK_UNIT = 16
_FEW_ROWS = 64
_ROWS_OF_ONE_PASS = 16  # `kInputsAtOnce`

_MAP_KIND, _LINEARS_KIND, _APPEND_KIND, _ATTEND_KIND = range(4)
_HEADER, _PLACE = "=qq", "qq"
_STRIDED, _TOKEN_HEADS = f"{_PLACE}{DIMS}q", f"{_PLACE}qqq"
_MAP = struct.Struct(f"{_HEADER}q{DIMS}qqqd{3 * _STRIDED}")
_LINEARS = struct.Struct(f"{_HEADER}qqqq{2 * _PLACE}")
_STEP_LINEAR = struct.Struct(f"=QqqqqQqqqd{5 * _PLACE}")
_APPEND = struct.Struct(f"{_HEADER}{_TOKEN_HEADS}{_PLACE}")
_ATTEND = struct.Struct(f"{_HEADER}{2 * _TOKEN_HEADS}qdd{4 * _PLACE}")
_STEP_CALL = struct.Struct("=qqQqQQqqQQQQqqqq")


class Function(enum.IntEnum):
    """What a map computes. The last two are reductions."""

    (
        ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, COPY, SQRT, EXP, SIGMOID, SILU, TANH,
        ERF, SOFTPLUS, COS, SIN, SUM, LARGEST,
    ) = range(18)  # fmt: skip


class Place(NamedTuple):
    """So many bytes into a slot."""

    slot: int
    offset: int = 0


NOWHERE = Place(-1)


class TokenHeads(NamedTuple):
    """`[heads, width]` with contiguous features."""

    place: Place
    heads: int
    head_stride: int
    width: int

    @property
    def fields(self) -> tuple[int, ...]:
        return (*self.place, *self[1:])


class StepLinear(NamedTuple):
    """One linear. `weight` is a `Matrix`, and `places` are those of W, the bias, A, B and y."""

    weight: abi.Fields
    expert_bytes: int
    rank: int
    adapter_dtype: torch.dtype
    scale: float
    places: Sequence[Place]


class Tokens(NamedTuple):
    """The tokens of an arena's rows, and the cache that they are in. All are on the host."""

    tokens: Tensor
    order: Tensor
    starts: Tensor
    key_mask: Tensor | None
    capacity: int
    cache_dtype: torch.dtype


def few_rows(kernel: str) -> int:
    """The most rows for a step's own linears. Beyond them `kernel` multiplies, as in training.

    Where torch may have matrix units, a step takes only what one pass over a weight serves.
    """
    return _ROWS_OF_ONE_PASS if kernel == BlasKernel.name else _FEW_ROWS


def padded_rank(rank: int) -> int:
    """The width of an adapter's B, as an instruction takes it."""
    return ceil_div(rank, _RANK_UNIT) * _RANK_UNIT


def padded_b(b: Tensor) -> Tensor:
    extra = padded_rank(b.shape[-1]) - b.shape[-1]
    return torch.nn.functional.pad(b, (0, extra)) if extra else b


def map_instruction(
    function: Function,
    shape: Sequence[int],
    operands: Sequence[tuple[Place, Sequence[int]]],
    constant: float,
    depth: tuple[int, int],
) -> bytes:
    """`operands` has the place and the strides of the result, of `x` and of `other`."""
    fields = [field for place, strides in operands for field in (*place, *strides)]
    return _MAP.pack(_MAP_KIND, _MAP.size, function, *shape, *depth, constant, *fields)


def linears_instruction(
    linears: Sequence[StepLinear],
    compute_dtype: torch.dtype,
    x: Place,
    inputs: int,
    picks: Place,
    experts: int,
) -> bytes:
    parts = [
        _STEP_LINEAR.pack(
            *each.weight, each.expert_bytes, each.rank, abi.DENSE_ENCODINGS[each.adapter_dtype],
            each.scale, *(field for place in each.places for field in place),
        )
        for each in linears
    ]  # fmt: skip
    size = _LINEARS.size + len(parts) * _STEP_LINEAR.size
    arithmetic = abi.COMPUTE_DTYPES.get(compute_dtype, abi.COMPUTE_DTYPES[torch.float32])
    head = _LINEARS.pack(_LINEARS_KIND, size, arithmetic, len(parts), inputs, experts, *x, *picks)
    return b"".join([head, *parts])


def append_instruction(heads: TokenHeads, cache: Place) -> bytes:
    return _APPEND.pack(_APPEND_KIND, _APPEND.size, *heads.fields, *cache)


def attend_instruction(
    query: TokenHeads,
    result: TokenHeads,
    key_heads: int,
    scale: float,
    soft_cap: float,
    places: Sequence[Place],
) -> bytes:
    """`places` are those of the keys, the values, each token's first key, and the sinks."""
    return _ATTEND.pack(
        _ATTEND_KIND, _ATTEND.size, *query.fields, *result.fields, key_heads, scale, soft_cap,
        *(field for place in places for field in place),
    )  # fmt: skip


def in_memory(instructions: bytes) -> Tensor:
    """Instructions at an aligned address."""
    return torch.tensor(np.frombuffer(instructions, np.uint8), device="cpu")


class Decoding(Family):
    """Replays the instructions of a decode step."""

    def run(
        self, stretches: Tensor, slots: Tensor, arena: Tensor, at: Tokens, scratch: tuple[int, int]
    ) -> None:
        """Run `stretches [count, 3]` on an `arena [rows, bytes]`, with `slots [count, 2]`.

        `scratch` has the widest input of an instruction, and the largest sum of padded ranks.
        """
        rows, sequences = len(at.tokens), len(at.starts)
        mask = 0
        if at.key_mask is not None:
            mask = abi.contiguous_address("mask", at.key_mask, torch.bool, sequences, at.capacity)
        self._run(
            "run_step", _STEP_CALL, stretches.data_ptr(), len(stretches), slots.data_ptr(),
            abi.contiguous_address("arena", arena, torch.uint8, rows, arena.shape[1]),
            rows, arena.shape[1],
            abi.contiguous_address("tokens", at.tokens, torch.int64, rows, 3),
            abi.contiguous_address("order", at.order, torch.int64, sequences),
            abi.contiguous_address("starts", at.starts, torch.int64, sequences),
            mask, at.capacity, abi.ACTIVATION_ENCODINGS[at.cache_dtype], *scratch,
        )  # fmt: skip

    def run_alone(self, stretches: Tensor, slots: Tensor, scratch: tuple[int, int]) -> None:
        """Run instructions once, whose slots are all addresses, and which use no cache."""
        fields = stretches.data_ptr(), len(stretches), slots.data_ptr(), 0, 1, *[0] * 7, *scratch
        self._run("run_step", _STEP_CALL, *fields)
