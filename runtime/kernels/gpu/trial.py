"""Find out before a run whether Triton works here. It needs a C compiler, for one thing."""

import torch

from lorapass.runtime.kernels.gpu.kernel import MOST_FUSED_TOKENS, TritonKernel
from lorapass.runtime.kernels.interface import KernelArgs
from lorapass.runtime.quant.four_bit import Nf4


def try_out(kernel: TritonKernel, device: torch.device) -> None:
    """Decode a small weight by both methods. Raises whatever Triton raises."""
    size, compute_dtype = 2 * MOST_FUSED_TOKENS, kernel.fastest_dtype
    format = Nf4(size, size, double_quant=True)
    values = torch.arange(size * size, dtype=torch.float32, device=device).sin()
    stored = format.encode(values.view(size, size))
    expected = format.decode(stored).T
    for tokens in (size, MOST_FUSED_TOKENS):
        x, y = (
            torch.eye(tokens, size, dtype=compute_dtype, device=device),
            expected.new_zeros(tokens, size),
        )
        kernel.forward(x, [KernelArgs(stored, format)], [y], compute_dtype)
        if not torch.allclose(y, expected[:tokens], atol=0.01):
            raise ArithmeticError(f"a trial product of {tokens} rows came out wrong")
