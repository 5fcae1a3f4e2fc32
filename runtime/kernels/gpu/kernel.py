"""The Triton kernel, which chooses its method by the shape of each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.kernels.gpu import buffered
from lorapass.runtime.kernels.gpu.experts import TritonExperts
from lorapass.runtime.kernels.gpu.operations import TritonOperations
from lorapass.runtime.kernels.gpu.weights import multiply_fused
from lorapass.runtime.kernels.interface import AdapterGrads, KernelArgs
from lorapass.runtime.kernels.products import float_compute_dtype, without_autograd_or_autocast
from lorapass.runtime.kernels.pytorch import PyTorchKernel

# Up to here a product is bound by reading the weight, and the buffer would be 9 times the traffic.
MOST_FUSED_TOKENS = 32


class TritonKernel(PyTorchKernel):
    """The `Kernel` of a GPU. A short batch is the PyTorch kernel's, with each weight fused."""

    name = "triton"
    operations = TritonOperations()
    experts = TritonExperts()

    def forward(
        self,
        x: Tensor,
        parts: Sequence[KernelArgs],
        outputs: Sequence[Tensor],
        compute_dtype: torch.dtype,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        compute_dtype = float_compute_dtype(compute_dtype)
        if not _wants_buffer(len(x), parts, compute_dtype):
            return super().forward(x, parts, outputs, compute_dtype, accumulate)
        with without_autograd_or_autocast(x.device):
            return buffered.forward(x, parts, outputs, compute_dtype, accumulate)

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
        if not _wants_buffer(len(grads[0]), parts, compute_dtype):
            return super().backward(x, parts, grads, projections, grad_x, compute_dtype, accumulate)
        with without_autograd_or_autocast(grads[0].device):
            return buffered.backward(
                x, parts, grads, projections, grad_x, compute_dtype, accumulate
            )

    def _write_output(
        self,
        output: Tensor,
        x: Tensor,
        part: KernelArgs,
        h: Tensor | None,
        compute_dtype: torch.dtype,
        accumulate: bool,
    ) -> None:
        if _is_ready(part, compute_dtype) or not (x.numel() and output.numel()):
            super()._write_output(output, x, part, h, compute_dtype, accumulate)
        else:
            multiply_fused(output, x, part, h, compute_dtype, False, accumulate)

    def _through_weight(
        self,
        total: Tensor,
        grad: Tensor,
        part: KernelArgs,
        compute_dtype: torch.dtype,
        accumulate: bool,
    ) -> None:
        if _is_ready(part, compute_dtype) or not (grad.numel() and total.numel()):
            super()._through_weight(total, grad, part, compute_dtype, accumulate)
        else:
            multiply_fused(total, grad, part, None, compute_dtype, True, accumulate)


def _wants_buffer(tokens: int, parts: Sequence[KernelArgs], compute_dtype: torch.dtype) -> bool:
    is_plain = all(_is_ready(part, compute_dtype) and not part.rank for part in parts)
    return tokens > MOST_FUSED_TOKENS and not is_plain


def _is_ready(part: KernelArgs, compute_dtype: torch.dtype) -> bool:
    """Whether cuBLAS can read the weight as it is stored."""
    return not part.format.is_quantized and part.weight.dtype == compute_dtype
