"""The kernel in plain PyTorch: any device, one decoded weight at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.kernels.interface import AdapterGrads, KernelArgs
from lorapass.runtime.kernels.products import (
    float_compute_dtype,
    multiply,
    without_autograd_or_autocast,
)


class PyTorchKernel:
    """The `Kernel` in torch's own ops. Adapter products are small, so they stay in fp32."""

    name = "pytorch"

    def __init__(self, fastest_dtype: torch.dtype = torch.float32) -> None:
        self.fastest_dtype = fastest_dtype

    def forward(
        self,
        x: Tensor,
        parts: Sequence[KernelArgs],
        outputs: Sequence[Tensor],
        compute_dtype: torch.dtype,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        compute_dtype = float_compute_dtype(compute_dtype)
        projections: list[Tensor | None] = []
        with without_autograd_or_autocast(x.device):
            for part, output in zip(parts, outputs, strict=True):
                projection = part.half_buffer if part.a is None else _masked(x, part) @ part.a.T
                self._write_output(output, x, part, projection, compute_dtype, accumulate)
                projections.append(projection)
        return projections

    def backward(
        self,
        x: Tensor | None,
        parts: Sequence[KernelArgs],
        grads: Sequence[Tensor],
        projections: Sequence[Tensor | None],
        grad_x: Tensor | None,
        compute_dtype: torch.dtype,
        accumulate: bool = False,
    ) -> list[AdapterGrads | None]:
        compute_dtype = float_compute_dtype(compute_dtype)
        adapter_grads: list[AdapterGrads | None] = []
        with without_autograd_or_autocast(grads[0].device):
            total = None if grad_x is None else grad_x.float()
            for part, grad, projection in zip(parts, grads, projections, strict=True):
                if total is not None:
                    adds = accumulate or bool(adapter_grads)
                    self._through_weight(total, grad, part, compute_dtype, adds)
                u, grad_a, grad_b = part.half_buffer, None, None
                if part.b is not None:
                    assert projection is not None
                    scaled = grad.float() * part.scale
                    u, grad_b = (
                        torch.mm(scaled, part.b, out=part.half_buffer),
                        scaled.T @ projection,
                    )
                if part.a is not None:
                    assert x is not None and u is not None
                    grad_a = u.T @ _masked(x, part)
                    if total is not None:
                        total += _masked(u @ part.a, part)
                adapter_grads.append((grad_a, grad_b) if part.rank else None)
            if grad_x is not None and total is not None and total is not grad_x:
                grad_x.copy_(total)
        return adapter_grads

    def _write_output(
        self,
        output: Tensor,
        x: Tensor,
        part: KernelArgs,
        h: Tensor | None,
        compute_dtype: torch.dtype,
        accumulate: bool,
    ) -> None:
        is_one_term = part.b is None and part.bias is None
        y = output if is_one_term else output.float()
        multiply(y, x.to(compute_dtype), _decoded(part, compute_dtype).T, accumulate)
        if part.b is not None:
            assert h is not None
            y.addmm_(h, part.b.T, alpha=part.scale)
        if part.bias is not None:
            y += part.bias
        if y is not output:
            output.copy_(y)

    def _through_weight(
        self,
        total: Tensor,
        grad: Tensor,
        part: KernelArgs,
        compute_dtype: torch.dtype,
        accumulate: bool,
    ) -> None:
        multiply(total, grad.to(compute_dtype), _decoded(part, compute_dtype), accumulate)


def _decoded(part: KernelArgs, compute_dtype: torch.dtype) -> Tensor:
    weight = part.format.decode(part.weight) if part.format.is_quantized else part.weight
    return weight.to(compute_dtype)


def _masked(matrix: Tensor, part: KernelArgs) -> Tensor:
    if part.mask is None:
        return matrix.float()
    return matrix * part.mask.factors(matrix.shape[0], matrix.shape[1], matrix.device)
