"""The kernel in plain PyTorch: any device, one decoded weight at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapass.runtime.kernels.interface import AdapterGrads, Part
from lorapass.runtime.quantization import dequantize


class PyTorchKernel:
    """See `interface.Kernel`. Adapter products are small, so they stay in fp32."""

    name = "pytorch"
    fastest_arithmetic = torch.float32

    def forward(
        self,
        x: Tensor,
        parts: Sequence[Part],
        outputs: Sequence[Tensor],
        arithmetic: torch.dtype,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        arithmetic = _float_arithmetic(arithmetic)
        projections: list[Tensor | None] = []
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            for part, output in zip(parts, outputs, strict=True):
                y = (x.to(arithmetic) @ _decoded(part, arithmetic).T).float()
                projection = part.link if part.a is None else _masked(x, part) @ part.a.T
                if part.b is not None:
                    assert projection is not None
                    y.addmm_(projection, part.b.T, alpha=part.scale)
                if part.bias is not None:
                    y += part.bias
                _store(output, y, accumulate)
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
        arithmetic = _float_arithmetic(arithmetic)
        adapter_grads: list[AdapterGrads | None] = []
        with torch.no_grad(), torch.autocast(grads[0].device.type, enabled=False):
            total = None if grad_x is None else torch.zeros_like(grad_x, dtype=torch.float32)
            for part, grad, projection in zip(parts, grads, projections, strict=True):
                if total is not None:
                    total += grad.to(arithmetic) @ _decoded(part, arithmetic)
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
            if grad_x is not None and total is not None:
                _store(grad_x, total, accumulate)
        return adapter_grads


def _float_arithmetic(arithmetic: torch.dtype) -> torch.dtype:
    return torch.float32 if arithmetic == torch.int16 else arithmetic


def _decoded(part: Part, arithmetic: torch.dtype) -> Tensor:
    weight = dequantize(part.weight, part.format) if part.format.is_quantized else part.weight
    return weight.to(arithmetic)


def _masked(matrix: Tensor, part: Part) -> Tensor:
    if part.mask is None:
        return matrix.float()
    return matrix * part.mask.factors(matrix.shape[0], matrix.shape[1], matrix.device)


def _store(target: Tensor, value: Tensor, accumulate: bool) -> None:
    target.copy_(value.add_(target) if accumulate else value)
