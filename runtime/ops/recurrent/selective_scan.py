"""Mamba's selective scan, in which each channel has a vector `h` as its state. At each token:

h = exp(step * rates) * h + step * x * key
y = sum of h * query + skip * x
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op_costs import FP32_BYTES, OpCost, Rank
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.kernels.cpu.recurrent import RecurrentOperations, Sweep
from lorapass.runtime.kernels.select import CPU_KERNELS
from lorapass.runtime.ops.recurrent.recurrence import Inputs, Recurrence, gpu_function, widened
from lorapass.runtime.tokens.layout import TokenLayout

# For each element of the state at each token. Most are the exponential's.
_FLOPS = 24


@dataclass(frozen=True)
class SelectiveScan(Recurrence):
    """For `x` and `step` of `[rows, length, channels]`, and one query and key for all channels.

    `rates` and a state are `[channels, width]`, and `skip` is `[channels]`.
    """

    per_token = ("x", "step", "query", "key")

    def __call__(
        self,
        x: Tensor,
        step: Tensor,
        query: Tensor,
        key: Tensor,
        rates: Tensor,
        skip: Tensor | None,
        state: Tensor | None = None,
        layout: TokenLayout | None = None,
    ) -> Any:
        return self.run((x, step, query, key, rates, skip), state, layout)

    def state_shape(self, inputs: Inputs) -> Shape:
        return tuple(inputs[4].shape)

    def head_dims(self) -> dict[str, int]:
        return {"x": 2, "step": 2, "rates": 0, "skip": 0, "state": 1}

    def cost(self, call: Call, rank: Rank) -> OpCost:
        states = call.x.elements * call.rates.shape[1]
        # In plain torch, autograd keeps them all.
        extra = 0 if self.kernel in CPU_KERNELS else 2 * FP32_BYTES * states
        return op_costs.streamed(call, _FLOPS * states, saves=call.tensors, extra=extra)

    def natively(
        self,
        native: RecurrentOperations,
        sweep: Sweep,
        inputs: Inputs,
        result: Tensor,
        needs_grad: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        tokens, (rates, skip) = self.matrices(inputs), inputs[4:]
        grads = native.selective_scan(sweep, tokens, rates, skip, result, needs_grad[4])
        return *grads, (result.float() * tokens[0]).sum(0) if needs_grad[5] else None

    def in_torch(
        self, inputs: Inputs, state: Tensor | None, lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor | None]:
        x, step, query, key, rates = map(widened, inputs[:5])
        skip = None if inputs[5] is None else widened(inputs[5])
        module, name = "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"
        if state is None and (scan := gpu_function(x, module, name)):
            result, final = scan(
                x.mT, step.mT, rates, key.mT, query.mT, skip, return_last_state=True
            )
            return result.mT, final
        state = x.new_zeros(len(x), *rates.shape) if state is None else state
        decays, updates = (step[..., None] * rates).exp(), (step * x)[..., None] * key[:, :, None]
        states = []
        for decay, update in zip(decays.unbind(1), updates.unbind(1), strict=True):
            states.append(state := torch.addcmul(update, decay, state))
        result = (torch.stack(states, 1) @ query[..., None])[..., 0] if states else x
        return result if skip is None else torch.addcmul(result, x, skip), state
