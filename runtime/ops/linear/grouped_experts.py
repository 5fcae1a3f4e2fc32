"""Experts with their adapters as one autograd node: the quick backward on rows sorted by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.int8_backward import allows_int8
from lorapass.runtime.core.sharding import COLUMN
from lorapass.runtime.kernels import KernelArgs, kernel_for
from lorapass.runtime.kernels.grouped import GroupedExperts, SortedRows
from lorapass.runtime.kernels.interface import AdapterGrads
from lorapass.runtime.memory.heap import new_buffer
from lorapass.runtime.ops.linear.looped_experts import LoopedExperts
from lorapass.runtime.ops.linear.lora_linears import as_matrix, kernel_dtype
from lorapass.runtime.ops.linear.site import Operands, Site, activation_dtype, fp32


class ExpertsCall(NamedTuple):
    """The constants of one call of the experts: all but its tensors.

    `leading` has the result's sizes but the last. With `only_saves`, the result's values are unset.
    """

    site: Site
    compute_dtype: torch.dtype
    rows: SortedRows
    leading: tuple[int, ...]
    dtype: torch.dtype
    only_saves: bool
    trains_weight: bool


class ExpertsQuickBackward(torch.autograd.Function):
    """The autograd node of the experts with their adapters.

    Saves `x` and each row's `x A^T`. It takes `x`, the rows' factors, and the `Operands`.
    """

    @staticmethod
    def forward(
        ctx: Any, call: ExpertsCall, x: Tensor, factors: Tensor | None, *tensors: Any
    ) -> Tensor:
        site, operands = call.site, Operands(*tensors)
        _, _, needs_factors, needs_weight, *_ = ctx.needs_input_grad
        experts = _experts_for(x.device, call)
        weight, _, a, b, salt = site.own(operands)
        weight = weight.mT if site.transposed and not site.format.is_quantized else weight
        stack = KernelArgs(
            weight, site.format, None, fp32(a), fp32(b), site.scale,
            site.mask(salt, call.rows.count), allows_int8=allows_int8(),
        )  # fmt: skip
        matrix = as_matrix(x.to(activation_dtype(call.compute_dtype)))
        dtype = _written_dtype(experts, call.dtype, call.rows.targets)
        y = new_buffer(x, (*call.leading, site.format.rows), dtype)
        h = experts.forward(
            matrix, stack, call.rows._replace(factors=factors),
            None if call.only_saves else as_matrix(y), call.compute_dtype,
        )  # fmt: skip
        needs_x = a is not None or needs_factors or needs_weight
        ctx.save_for_backward(matrix if needs_x else None, h, factors, operands.a, operands.b)
        ctx.call, ctx.experts, ctx.stack = call, experts, stack
        ctx.x_shape, ctx.x_dtype = x.shape, x.dtype
        return y.to(call.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, h, factors, *_ = ctx.saved_tensors
        site, experts, rows = ctx.call.site, ctx.experts, ctx.call.rows._replace(factors=factors)
        _, needs_x, needs_factors, needs_weight, *_ = ctx.needs_input_grad
        grad = as_matrix(grad_y.to(_written_dtype(experts, grad_y.dtype, None)))
        grad_x = grad_weight = None
        if needs_x or needs_factors:
            dtype = _written_dtype(experts, ctx.x_dtype, rows.sources)
            grad_x = new_buffer(grad, ctx.x_shape, dtype)
        grad_factors = torch.empty_like(factors) if needs_factors else None
        own = experts.backward(
            x, ctx.stack, rows, grad, h,
            None if grad_x is None else as_matrix(grad_x), grad_factors, ctx.call.compute_dtype,
        )  # fmt: skip
        if needs_weight:
            grad_weight = experts.weight_gradient(x, rows, grad, site.experts)
            grad_weight = grad_weight.mT if site.transposed else grad_weight
        grad_x, (grad_a, grad_b) = grad_x if needs_x else None, _whole_adapter_grads(site, *own)
        return None, grad_x, grad_factors, grad_weight, None, grad_a, grad_b, None


def _experts_for(device: torch.device, call: ExpertsCall) -> GroupedExperts:
    """The kernel's own grouped products, which give the weights no gradient, or else a loop."""
    kernel, ends = kernel_for(device), call.rows.ends
    grouped = getattr(kernel, "experts", None)
    if grouped is not None and isinstance(ends, Tensor) and not call.trains_weight:
        return grouped
    return LoopedExperts(
        kernel, ends.tolist() if isinstance(ends, Tensor) else ends, call.rows.count
    )


def _written_dtype(
    experts: GroupedExperts, dtype: torch.dtype, index: Tensor | None
) -> torch.dtype:
    """The dtype in which `experts` write a tensor of `dtype`, whose rows they add up at `index`."""
    if not isinstance(experts, LoopedExperts):
        return dtype
    return kernel_dtype(dtype) if index is None else torch.float32


def _whole_adapter_grads(site: Site, grad_a: Tensor | None, grad_b: Tensor | None) -> AdapterGrads:
    """A rank's `dA` and `dB` of all experts, with zeros for what other ranks compute."""
    if site.sharding is None or grad_a is None or grad_b is None:
        return grad_a, grad_b
    if site.sharding.role == COLUMN:
        return grad_a, site.sharding.spread(grad_b, 1)
    return site.sharding.spread(grad_a, 2), grad_b
