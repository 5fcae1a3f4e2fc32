"""The kernel in plain PyTorch: any device, one decoded weight at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.kernels.interface import AdapterGrads, Part
from lorapass.runtime.kernels.products import float_arithmetic, multiply, plain_arithmetic
from lorapass.runtime.quant.quantization import dequantize


class PyTorchKernel:
    """See `interface.Kernel`. Adapter products are small, so they stay in fp32."""

    name = "pytorch"

    def __init__(self, fastest_arithmetic: torch.dtype = torch.float32) -> None:
        self.fastest_arithmetic = fastest_arithmetic

    def forward(
        self,
        x: Tensor,
        parts: Sequence[Part],
        outputs: Sequence[Tensor],
        arithmetic: torch.dtype,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        arithmetic = float_arithmetic(arithmetic)
        projections: list[Tensor | None] = []
        with plain_arithmetic(x.device):
            for part, output in zip(parts, outputs, strict=True):
                projection = part.link if part.a is None else _masked(x, part) @ part.a.T
                self._write_output(output, x, part, projection, arithmetic, accumulate)
                projections.append(projection)
        return projections

    def backward(
        self,
        x: Tensor | None,
        parts: Sequence[Part],
        grads: Sequence[Tensor],
        projections: Sequence[Tensor | None],
        grad_x: Tensor | None,
        arithmetic: torch.dtype,
        accumulate: bool = False,
    ) -> list[AdapterGrads | None]:
        arithmetic = float_arithmetic(arithmetic)
        adapter_grads: list[AdapterGrads | None] = []
        with plain_arithmetic(grads[0].device):
            total = None if grad_x is None else grad_x.float()
            for part, grad, projection in zip(parts, grads, projections, strict=True):
                if total is not None:
                    adds = accumulate or bool(adapter_grads)
                    self._through_weight(total, grad, part, arithmetic, adds)
                u, grad_a, grad_b = part.link, None, None
                if part.b is not None:
                    assert projection is not None
                    scaled = grad.float() * part.scale
                    u, grad_b = torch.mm(scaled, part.b, out=part.link), scaled.T @ projection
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
        part: Part,
        h: Tensor | None,
        arithmetic: torch.dtype,
        accumulate: bool,
    ) -> None:
        is_one_term = part.b is None and part.bias is None
        y = output if is_one_term else output.float()
        multiply(y, x.to(arithmetic), _decoded(part, arithmetic).T, accumulate)
        if part.b is not None:
            assert h is not None
            y.addmm_(h, part.b.T, alpha=part.scale)
        if part.bias is not None:
            y += part.bias
        if y is not output:
            output.copy_(y)

    def _through_weight(
        self, total: Tensor, grad: Tensor, part: Part, arithmetic: torch.dtype, accumulate: bool
    ) -> None:
        multiply(total, grad.to(arithmetic), _decoded(part, arithmetic), accumulate)


def _decoded(part: Part, arithmetic: torch.dtype) -> Tensor:
    weight = dequantize(part.weight, part.format) if part.format.is_quantized else part.weight
    return weight.to(arithmetic)


def _masked(matrix: Tensor, part: Part) -> Tensor:
    if part.mask is None:
        return matrix.float()
    return matrix * part.mask.factors(matrix.shape[0], matrix.shape[1], matrix.device)
