"""The number whose gradients `verify` compares: the model's loss, or one made of its outputs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.errors import ModelError
from lorapass.execution.plain_model import analysis_copy
from lorapass.runtime.torch_internals import tree_leaves
from lorapass.utils.loss_output import find_loss
from lorapass.verifying.samples import noise_like


def takes_a_step(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    """Whether `lorapass.step` serves: every argument has a name, and the model returns a loss."""
    if any(name.isdecimal() for name in batch):
        return False
    try:
        return find_loss(dry_run(analysis_copy(model), [batch]).output) is not None
    except DryRunError:
        return True  # The step then gives the model's own error.


def objective_of(output: Any, batch: Mapping[str, Any]) -> Tensor:
    """The loss in `output`. If it has none, its mean squared distance from fixed random targets."""
    if (loss := find_loss(output)) is not None:
        return loss
    mask, errors = batch.get("attention_mask"), []
    for number, values in enumerate(_floating_tensors(output)):
        counts = values.isfinite()
        if isinstance(mask, Tensor) and values.shape[: mask.ndim] == mask.shape:
            # What a model returns for padding is unspecified.
            counts = counts & mask.bool().view(*mask.shape, *[1] * (values.ndim - mask.ndim))
        error = values.float().where(counts, 0) - noise_like(values, number) * counts
        errors.append(error.square().mean())
    if not errors:
        raise ModelError("the model returns no floating-point tensor, so nothing has a gradient")
    return torch.stack(errors).sum()


def _floating_tensors(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _floating_tensors([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])
