"""A stack of experts as one autograd node, for a kernel that runs all of them at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.sharding import COLUMN
from lorapass.runtime.kernels import KernelArgs, kernel_for
from lorapass.runtime.kernels.grouped import GroupedExperts, SortedRows
from lorapass.runtime.kernels.interface import AdapterGrads
from lorapass.runtime.ops.linear.lora_linears import as_matrix
from lorapass.runtime.ops.linear.site import Operands, Site, activation_dtype, fp32


class StackCall(NamedTuple):
    """`leading` has the result's sizes but the last. With `only_saves`, its values are unset."""

    site: Site
    compute_dtype: torch.dtype
    rows: SortedRows
    leading: tuple[int, ...]
    dtype: torch.dtype
    only_saves: bool


def grouped_experts_for(device: torch.device) -> GroupedExperts | None:
    return getattr(kernel_for(device), "experts", None)


class AllExpertsAtOnce(torch.autograd.Function):
    """Saves `x` and each row's `x A^T`. The experts' own weights get no gradient."""

    @staticmethod
    def forward(
        ctx: Any, call: StackCall, x: Tensor, factors: Tensor | None, *tensors: Any
    ) -> Tensor:
        site, operands, experts = call.site, Operands(*tensors), grouped_experts_for(x.device)
        assert experts is not None
        weight, _, a, b, salt = site.own(operands)
        weight = weight.mT if site.transposed and not site.format.is_quantized else weight
        mask = site.mask(salt, call.rows.count)
        stack = KernelArgs(weight, site.format, None, fp32(a), fp32(b), site.scale, mask)
        matrix = as_matrix(x.to(activation_dtype(call.compute_dtype)))
        y = x.new_empty((*call.leading, site.format.rows), dtype=call.dtype)
        h = experts.forward(
            matrix, stack, call.rows._replace(factors=factors),
            None if call.only_saves else as_matrix(y), call.compute_dtype,
        )  # fmt: skip
        needs_x = a is not None or ctx.needs_input_grad[2]
        ctx.save_for_backward(matrix if needs_x else None, h, factors, operands.a, operands.b)
        ctx.call, ctx.experts, ctx.stack = call, experts, stack
        ctx.x_shape, ctx.x_dtype = x.shape, x.dtype
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, h, factors, *_ = ctx.saved_tensors
        needs_x, needs_factors = ctx.needs_input_grad[1:3]
        grad_x = None
        if needs_x or needs_factors:
            grad_x = grad_y.new_empty(ctx.x_shape, dtype=ctx.x_dtype)
        grad_factors = torch.empty_like(factors) if needs_factors else None
        own = ctx.experts.backward(
            x, ctx.stack, ctx.call.rows._replace(factors=factors), as_matrix(grad_y), h,
            None if grad_x is None else as_matrix(grad_x), grad_factors, ctx.call.compute_dtype,
        )  # fmt: skip
        grad_a, grad_b = whole_adapter_grads(ctx.call.site, *own)
        return None, grad_x if needs_x else None, grad_factors, None, None, grad_a, grad_b, None


def whole_adapter_grads(site: Site, grad_a: Tensor | None, grad_b: Tensor | None) -> AdapterGrads:
    """A rank's `dA` and `dB` of a stack, with zeros for what other ranks compute."""
    if site.sharding is None or grad_a is None or grad_b is None:
        return grad_a, grad_b
    if site.sharding.role == COLUMN:
        return grad_a, site.sharding.spread(grad_b, 1)
    return site.sharding.spread(grad_a, 2), grad_b
