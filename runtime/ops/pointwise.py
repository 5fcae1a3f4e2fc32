"""Chains of pointwise ops as single ops, which save only their inputs for backward.

Each names the `kernel` that runs it, as a `Target` does. With `Columns`, it writes its result or
its gradients where the linears beside it read them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.op import Op, result_like
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.strides import with_contiguous_features
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.by_name import native_family, pointwise_operations
from lorapass.runtime.kernels.cpu.operations import Operations, Pairing
from lorapass.runtime.kernels.wide_rows import Columns, new_side_by_side
from lorapass.runtime.memory.heap import new_buffer
from lorapass.runtime.ops.linear.lora_linears import as_matrix
from lorapass.runtime.ops.linear.site import fp32


@dataclass(frozen=True)
class FrozenRmsNorm(Op):
    """The fused RMS norm.

    `x / sqrt(mean(x^2) + epsilon) * weight` as `dtype`, for a weight that needs no gradient.
    """

    kernel: str
    epsilon: float
    result_in: Columns | None = None
    traits = Trait.TOKENWISE

    def __call__(self, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        # The Triton program reads any dtype, which saves a launch.
        weight = weight.contiguous() if weight is not None and weight.is_cuda else fp32(weight)
        if x.ndim == 4 and x.stride(1) < x.stride(2):  # Heads are rows only in the order of tokens.
            return _RmsNorm.apply(self, x.transpose(1, 2), weight, dtype).transpose(1, 2)
        return _RmsNorm.apply(self, x, weight, dtype)

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, dtype=call.dtype)

    def describe(self) -> str:
        return f"epsilon {self.epsilon:g}{_placed('result', self.result_in)}"


class _RmsNorm(torch.autograd.Function):
    """Its autograd node. Saves `x` and the weight. Backward finds the norm again."""

    @staticmethod
    def forward(
        ctx: Any, op: FrozenRmsNorm, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        result = new_result(x, dtype, op.result_in)
        pointwise_operations(op.kernel).rms_norm(
            as_matrix(x), weight, op.epsilon, as_matrix(result)
        )
        ctx.save_for_backward(x, weight)
        ctx.op = op
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = new_buffer(x, x.shape)
        pointwise_operations(ctx.op.kernel).rms_norm(
            as_matrix(x), weight, ctx.op.epsilon, as_matrix(grad_x), as_matrix(grad)
        )
        return None, grad_x, None, None


@dataclass(frozen=True)
class GatedActivation(Op):
    """The fused gate of an MLP. `activation(gate) * up`, for tensors of one shape."""

    kernel: str
    activation: str
    result_in: Columns | None = None
    gradients_in: Columns | None = None
    traits = Trait.POINTWISE

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return _Gate.apply(self, gate, up)

    def describe(self) -> str:
        places = _placed("result", self.result_in), _placed("gradients", self.gradients_in)
        return self.activation + "".join(places)


class _Gate(torch.autograd.Function):
    """Its autograd node. Saves `gate` and `up`. Backward applies the activation again."""

    @staticmethod
    def forward(ctx: Any, op: GatedActivation, gate: Tensor, up: Tensor) -> Tensor:
        result = new_result(gate, torch.promote_types(gate.dtype, up.dtype), op.result_in)
        pointwise_operations(op.kernel).gate(op.activation, *map(as_matrix, (gate, up, result)))
        ctx.save_for_backward(gate, up)
        ctx.op = op
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if (columns := ctx.op.gradients_in) is None:
            grads = [new_buffer(gate, gate.shape), new_buffer(up, up.shape)]
        else:
            grads = new_side_by_side(gate, gate.shape[:-1], columns, gate.dtype)
        matrices = map(as_matrix, (gate, up, grad, *grads))
        pointwise_operations(ctx.op.kernel).gate_backward(ctx.op.activation, *matrices)
        return None, *grads


@dataclass(frozen=True)
class Rotary(Op):
    """The fused rotary embedding.

    `x * cos + cat(-x2, x1) * sin` in the dtype of an `x` of at most four dims. The tables get no
    gradient. Only the native kernel takes a `pairing`, for the other kinds.
    """

    kernel: str
    pairing: Pairing | None = None
    traits = Trait.TOKENWISE | Trait.ANY_DTYPE
    cost = staticmethod(op_costs.saves_frozen)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _Rotary.apply(self, x, cos, sin)

    def describe(self) -> str:
        return str(self.pairing or "")


class _Rotary(torch.autograd.Function):
    """Its autograd node. Saves only the tables: backward is the rotation's transpose."""

    @staticmethod
    def forward(ctx: Any, op: Rotary, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.op = op
        return _rotated(op, x, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, _rotated(ctx.op, grad, cos, sin, backward=True), None, None


def _rotated(op: Rotary, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    x = with_contiguous_features(x)
    strides = torch.empty_like(x, device="meta").stride()
    result = target = new_buffer(x, x.shape, strides=strides if strides[-1] == 1 else ())
    while x.ndim < 4:
        x, target = x[None], target[None]
    cos, sin = (with_contiguous_features(table).expand(*x.shape[:-1], -1) for table in (cos, sin))
    if op.pairing is None:
        pointwise_operations(op.kernel).rotary(x, cos, sin, target, backward)
    else:
        native_family(Operations, op.kernel).rotary(x, cos, sin, target, backward, op.pairing)
    return result


def new_result(like: Tensor, dtype: torch.dtype, columns: Columns | None) -> Tensor:
    """An empty tensor of that shape, in the `columns` of a wide matrix if there are any."""
    if columns is None:
        return new_buffer(like, like.shape, dtype)
    return new_side_by_side(like, like.shape[:-1], columns, dtype)[0]


def _placed(what: str, columns: Columns | None) -> str:
    return "" if columns is None else f", {what} in {columns}"
