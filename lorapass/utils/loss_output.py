"""Find the loss in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lorapass.errors import DataError


def loss_in(output: Any, batch: Mapping[str, Any]) -> Tensor:
    """The loss in a model's output for `batch`, which must have one."""
    if (loss := find_loss(output)) is None:
        raise DataError(f"the model returned no loss for a batch of {', '.join(batch)}: add labels")
    return loss


def loss_or_output(output: Any) -> Any:
    loss = find_loss(output)
    return output if loss is None else loss


def find_loss(output: Any) -> Tensor | None:
    """The scalar loss in a model's output, be that a mapping, a tuple or a tensor; or None."""
    if isinstance(output, Mapping):
        candidates = [output.get("loss")]
    elif isinstance(output, tuple | list):
        candidates = [getattr(output, "loss", None), *output]
    else:
        candidates = [getattr(output, "loss", output)]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.numel() == 1:
            return candidate
    return None
