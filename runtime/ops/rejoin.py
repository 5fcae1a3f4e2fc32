"""A returned copy in half precision that sees the gradient of the fp32 value that it stands for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait


@dataclass(frozen=True)
class Rejoin(Op):
    """The values of `exact`. Their gradient passes through `returned`, which is `exact` rounded.

    What that rounds off goes straight to `exact`, unless a hook may have changed the rest.
    """

    traits = Trait.RANK_LOCAL
    cost = staticmethod(op_costs.view)

    def __call__(self, exact: Tensor, returned: Tensor) -> Tensor:
        if not returned.requires_grad:
            return exact
        # This makes the table that will hold the hooks, and that outlives the tensor.
        returned.register_hook(lambda grad: None).remove()
        return _Rejoin.apply(exact, returned)

    def result_type(self, call: Call) -> TensorType:
        return call.exact.but()


class _Rejoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exact: Tensor, returned: Tensor) -> Tensor:
        ctx.hooks, ctx.dtype = returned._backward_hooks, returned.dtype
        return exact.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        rounded = grad.to(ctx.dtype)
        return None if ctx.hooks else grad - rounded, rounded
