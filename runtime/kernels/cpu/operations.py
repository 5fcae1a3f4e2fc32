"""The native code besides the linears. It sums in fp32, and ignores autograd and autocast.

Activations are float32 or bfloat16 with a contiguous last dimension. Results are written to the
tensors that the caller gives.
"""

import ctypes
import struct
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.cpu import abi

ACTIVATIONS = ("silu", "tanh_gelu")


class AttentionTensors(NamedTuple):
    """The tensors of one attention call.

    Each is `[batch, heads, tokens, features]`. Query heads share key heads in equal groups.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class Operations:
    """The native ops besides the linears, for one of `abi.PATHS`."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        self._library = library
        self._path = abi.PATHS.index(name)

    def attention(
        self,
        tensors: AttentionTensors,
        log_sums: Tensor,
        scale: float,
        is_causal: bool,
        ranges: Tensor | None,
        grads: AttentionTensors | None = None,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        """Write the output and the flat `log_sums`. Given `grads`, read both and do the backward.

        `ranges`, from `key_ranges`, is `[batch or 1, queries, 2]`. It overrides `is_causal`.
        The factors of its products are rounded to `compute_dtype`, if this path has that.
        """
        batch, heads, queries, key_width = tensors.query.shape
        _, key_heads, keys, value_width = tensors.value.shape
        group = heads // key_heads if key_heads else 0
        if group * key_heads != heads or keys >= 2**31:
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
            "attention_forward" if grads is None else "attention_backward", abi.ATTENTION_CALL,
            abi.COMPUTE_DTYPES.get(compute_dtype, abi.COMPUTE_DTYPES[torch.float32]),
            batch, key_heads, group, queries, keys, key_width, value_width, scale, is_causal,
            *ranges_fields, abi.floats_address("log_sums", log_sums, batch * heads * queries),
            *fields,
        )  # fmt: skip

    def key_ranges(self, mask: Tensor) -> Tensor | None:
        """`[..., 2]`: where each row's run of True starts and ends. None if a row has two runs."""
        address = abi.contiguous_address("mask", mask, torch.bool, *mask.shape)
        ranges = mask.new_empty((*mask.shape[:-1], 2), dtype=torch.int64)
        rows, keys = ranges.numel() // 2, mask.shape[-1]
        found = self._library.lorapass_find_ranges(address, rows, keys, ranges.data_ptr())
        return ranges if found else None

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        result: Tensor,
        grad: Tensor | None = None,
    ) -> None:
        """`x / sqrt(mean(x^2) + epsilon) * weight` by rows. Given `grad`, the gradient of `x`."""
        address = 0 if weight is None else abi.floats_address("weight", weight, x.shape[1])
        matrices = _alike({"x": x, "grad": grad}, {"result": result})
        self._run("rms_norm", abi.NORM_CALL, epsilon, address, *matrices)

    def gate(self, activation: str, gate: Tensor, up: Tensor, result: Tensor) -> None:
        """`activation(gate) * up`, for matrices."""
        matrices = _alike({"gate": gate, "up": up, "grad": None}, {"result": result, "": None})
        self._run("gate", abi.GATE_CALL, ACTIVATIONS.index(activation), *matrices)

    def gate_backward(
        self,
        activation: str,
        gate: Tensor,
        up: Tensor,
        grad: Tensor,
        grad_gate: Tensor,
        grad_up: Tensor,
    ) -> None:
        read = {"gate": gate, "up": up, "grad": grad}
        matrices = _alike(read, {"grad_gate": grad_gate, "grad_up": grad_up})
        self._run("gate", abi.GATE_CALL, ACTIVATIONS.index(activation), *matrices)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, result: Tensor, backward: bool) -> None:
        """`x * cos + cat(-x2, x1) * sin` or its transpose, for four tensors of one 4-D shape."""
        shape = tuple(x.shape)
        if len(shape) != 4 or shape[-1] % 2:
            raise ValueError(f"x must have 4 dimensions and two equal halves, not {list(shape)}")
        self._run(
            "rotary", abi.ROTARY_CALL, *shape, backward,
            *abi.heads_fields("x", x, shape, False),
            *abi.heads_fields("cos", cos, shape, False),
            *abi.heads_fields("sin", sin, shape, False),
            *abi.heads_fields("result", result, shape, True),
        )  # fmt: skip

    def scan_logits(
        self,
        logits: Tensor,
        labels: Tensor,
        first_class: int,
        peak: Tensor,
        others: Tensor,
        label_logits: Tensor,
    ) -> Tensor:
        """See `scan.scan_logits`."""
        rows, cols = logits.shape
        if logits.dtype != torch.float32:
            raise ValueError(f"logits must be float32, not {logits.dtype}")
        decay = logits.new_empty(rows, 1)
        columns = {"peak": peak, "others": others, "label_logits": label_logits, "decay": decay}
        self._run(
            "scan_logits", abi.SCAN_CALL,
            *abi.activation_fields("logits", logits, rows, cols, True),
            abi.contiguous_address("labels", labels, torch.int64, rows), first_class,
            *(abi.floats_address(name, column, rows, 1) for name, column in columns.items()),
        )  # fmt: skip
        return decay

    def quantize(self, weight: Tensor, table: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
        """The packed codes and the fp32 scales of `weight`, for the 16 values in `table`."""
        if weight.dtype not in abi.DENSE_ENCODINGS or block_size < 2 or block_size % 2:
            raise ValueError(f"cannot quantize {weight.dtype} in blocks of {block_size}")
        count = weight.numel()
        order = table.argsort()
        bounds = (table[order[:-1]] + table[order[1:]]) / 2
        codes = weight.new_empty(ceil_div(count, 2), dtype=torch.uint8)
        scales = weight.new_empty(ceil_div(count, block_size), dtype=torch.float32)
        self._run(
            "quantize", abi.QUANTIZE_CALL,
            abi.contiguous_address("weight", weight, weight.dtype, *weight.shape),
            abi.DENSE_ENCODINGS[weight.dtype], count, block_size,
            abi.floats_address("bounds", bounds, 15), order.data_ptr(),
            codes.data_ptr(), scales.data_ptr(),
        )  # fmt: skip
        return codes, scales

    def _run(self, function: str, call: struct.Struct, *fields: float) -> None:
        packed = call.pack(self._path, torch.get_num_threads(), *fields)
        abi.check_status(getattr(self._library, f"lorapass_{function}")(packed), self.name)


def _alike(read: Mapping[str, Tensor | None], written: Mapping[str, Tensor | None]) -> list[int]:
    """The fields of matrices that all have the shape of the first."""
    first = next(iter(read.values()))
    assert first is not None
    rows, cols = first.shape
    fields: list[int] = []
    for name, matrix in {**read, **written}.items():
        if matrix is None:
            fields += abi.NO_MATRIX
        else:
            fields += abi.activation_fields(name, matrix, rows, cols, name in written)
    return fields
