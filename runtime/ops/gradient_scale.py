"""Gradient scales, which keep gradients within fp16's range where nobody scales the loss.

A stretch of ops that work in fp16 has one factor `c`, a power of two. Gradients are multiplied by
`c` at its results and by `1 / c` at its inputs, so outside it they are the true ones. `c` follows
from the first gradient to arrive, on its own device, and so suits a `GradScaler`'s as well.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.sharding import TpGroup
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import group_of
from lorapass.runtime.torch_internals import backward_pass_id, tree_map_only

# The largest entry comes to between 8 and 16: it may grow 4,000 times within the stretch.
_EXPONENT = 3
_LARGEST_SHIFT = 100

_is_scaled = contextvars.ContextVar("is_loss_scaled", default=False)


@contextlib.contextmanager
def loss_is_scaled() -> Iterator[None]:
    """A context in which the caller scales the loss, so that calls leave their gradients alone."""
    token = _is_scaled.set(True)
    try:
        yield
    finally:
        _is_scaled.reset(token)


def is_loss_scaled() -> bool:
    """Whether the caller scales the loss. Under fp16 autocast a `GradScaler` does, as usual."""
    return _is_scaled.get() or any(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        for device in ("cpu", "cuda")
    )


class GradientScale:
    """The factor of one run of a stretch. A `tp_group` sums its gradients, and so shares it."""

    def __init__(self, tp_group: TpGroup | None = None) -> None:
        self._tp_group = tp_group
        self._backward_pass: int | None = None
        self.factor: Tensor | float = 1.0

    def choose(self, grad: Tensor) -> None:
        """Set the factor from `grad`, unless this backward pass has set it already."""
        if self._backward_pass == (current := backward_pass_id()):
            return
        largest = grad.abs().amax().float() if grad.numel() else grad.new_zeros(()).float()
        if self._tp_group is not None:
            largest = group_of(self._tp_group).all_reduce(largest[None])[0] / self._tp_group.size
        shift = (_EXPONENT - largest.log2().floor()).nan_to_num(0, posinf=0, neginf=0)
        # A loss's gradient says little about those before it, and may be scaled on purpose.
        least = -_LARGEST_SHIFT if grad.ndim else 0
        self._backward_pass, self.factor = current, shift.clamp(least, _LARGEST_SHIFT).exp2()


@dataclass(frozen=True)
class NewGradientScale(Op):
    """A new `GradientScale`, for one run of a stretch."""

    tp_group: TpGroup | None
    traits = Trait.METADATA

    def __call__(self) -> GradientScale:
        return GradientScale(self.tp_group)


@dataclass(frozen=True)
class ScaleGradient(Op):
    """The identity, at a result of a stretch or else at an input."""

    is_result: bool
    traits = Trait.RANK_LOCAL
    cost = staticmethod(op_costs.view)

    def __call__(self, value: Tensor, scale: GradientScale) -> Tensor:
        is_tracked = value.requires_grad and torch.is_grad_enabled()
        return _Scaled.apply(value, scale, self.is_result) if is_tracked else value

    def result_type(self, call: Call) -> TensorType:
        return call.value.but()


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: GradientScale, is_result: bool) -> Tensor:
        ctx.scale, ctx.is_result = scale, is_result
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        if not ctx.is_result:
            return grad.float() / ctx.scale.factor, None, None
        ctx.scale.choose(grad)
        return grad.float() * ctx.scale.factor, None, None


def run_scaled(compute_dtype: torch.dtype, op: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`op(*inputs)`, outside a graph, as a stretch of its own."""
    if compute_dtype != torch.float16 or not torch.is_grad_enabled() or is_loss_scaled():
        return op(*inputs)
    scale, at_input = GradientScale(), ScaleGradient(is_result=False)
    result = op(*tree_map_only(Tensor, lambda value: at_input(value, scale), inputs))
    return ScaleGradient(is_result=True)(result, scale)
