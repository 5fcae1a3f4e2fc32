"""What every hand-written backward is wrapped in."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lorapass.errors import ModelError


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses a second derivative. torch's own often lets one pass, without this op's terms."""

    # A model may call autograd inside its forward, where Dynamo would trace the kernels.
    @torch.compiler.disable
    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise ModelError(
                "create_graph=True is not supported: a transformed model has first derivatives only"
            )
        return backward(ctx, *grads)

    return checked
