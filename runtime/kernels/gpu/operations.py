"""The Triton forms of the pointwise `Operations`, for activations of any float dtype."""

import torch
from torch import Tensor

from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.gpu.launching import launch, power_of_two, rows_of
from lorapass.runtime.kernels.gpu.programs import pointwise

# Elements that a program of four warps handles at a time.
_BLOCK = 2048


class TritonOperations:
    """The pointwise ops in Triton, with the methods of the CPU's `Operations`."""

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        result: Tensor,
        grad: Tensor | None = None,
    ) -> None:
        rows, width = x.shape
        launch(
            pointwise.rms_norm, (rows if width else 0,), x.device, *rows_of(result), *rows_of(x),
            *rows_of(grad), weight, epsilon, width, min(power_of_two(width), _BLOCK),
        )  # fmt: skip

    def gate(self, activation: str, gate: Tensor, up: Tensor, result: Tensor) -> None:
        _gate(activation, result, gate, up, None, None)

    def gate_backward(
        self,
        activation: str,
        gate: Tensor,
        up: Tensor,
        grad: Tensor,
        grad_gate: Tensor,
        grad_up: Tensor,
    ) -> None:
        _gate(activation, grad_gate, gate, up, grad, grad_up)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, result: Tensor, backward: bool) -> None:
        if not x.numel():
            return
        count, half = x.numel() // x.shape[3], x.shape[3] // 2
        cols = power_of_two(half)
        rows = max(_BLOCK // 2 // cols, 1)
        tensors = (value for t in (result, x, cos, sin) for value in (t, *t.stride()[:3]))
        launch(
            pointwise.rotary, (ceil_div(count, rows),), x.device, *tensors,
            count, *x.shape[1:3], half, rows, cols, backward,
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
        rows, width = logits.shape
        decay = logits.new_empty((rows, 1), dtype=torch.float32)
        # The width follows the number of tokens, so only its powers of two are compiled.
        steps = power_of_two(ceil_div(width, _BLOCK))
        launch(
            pointwise.scan_logits, (rows,), logits.device, *rows_of(logits), width, labels,
            first_class, peak, others, label_logits, decay, _BLOCK, steps,
        )  # fmt: skip
        return decay


def _gate(activation: str, result: Tensor, *others: Tensor | None) -> None:
    rows, width = result.shape
    launch(
        pointwise.gate, (rows, ceil_div(width, _BLOCK)), result.device, *rows_of(result),
        *(value for matrix in others for value in rows_of(matrix)),
        width, _BLOCK, activation == "tanh_gelu",
    )  # fmt: skip
