"""One training step, and clipping."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.compiler.forward import compiled_of
from lorapass.errors import DataError, PlanError

IGNORED_LABEL = -100


def step(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Run forward and backward on the model's keyword arguments, and return the loss.

    Gradients accumulate in `.grad`.
    """
    compiled_of(model)
    _check_batch(batch)
    with torch.enable_grad():
        loss = _loss_in(model(**batch), batch)
        loss.backward()
    return loss.detach()


def evaluate(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The loss that `step` would return, in eval mode and without gradients."""
    compiled_of(model)
    _check_batch(batch)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            return _loss_in(model.eval()(**batch), batch)
    finally:
        for module, training in modes:
            module.training = training


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their norm is at most `max_norm`. Return the norm before."""
    compiled_of(model)
    if not max_norm >= 0:
        raise PlanError(f"max_norm={max_norm!r} is invalid: it must be at least 0")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return nn.utils.clip_grad_norm_(trained, max_norm, foreach=True)


def _check_batch(batch: Mapping[str, Any]) -> None:
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a dict of keyword arguments, not a {type(batch).__name__}")
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and not (labels != IGNORED_LABEL).any():
        raise DataError("the batch has no labelled token, so its mean loss is undefined")


def _loss_in(output: Any, batch: Mapping[str, Any]) -> Tensor:
    if isinstance(output, Mapping):
        candidates = [output.get("loss")]
    elif isinstance(output, tuple | list):
        candidates = [getattr(output, "loss", None), *output]
    else:
        candidates = [getattr(output, "loss", output)]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.numel() == 1:
            return candidate
    raise DataError(f"the model returned no loss for a batch of {', '.join(batch)}: add labels")
