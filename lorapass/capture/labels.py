"""Learn from dry runs which of a batch's labels the model's loss counts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.capture.dry_run import Targets, loss_targets
from lorapass.capture.example_inputs import LABELS, guess_examples


@dataclass(frozen=True)
class Labelling:
    """How a model's loss reads its labels.

    It counts those under `key`, but for the first `shift` of each row.
    `mask` is the input by which the model itself drops labels, if it does.
    """

    key: str
    shift: int
    ignore_index: int
    mask: str | None = None


def find_labelling(weightless: nn.Module, known: Mapping[str, Any] | None) -> Labelling | None:
    """Which labels the loss counts, or None if it is no cross-entropy. `known` is an example."""
    for example in itertools.chain([known] if known else [], guess_examples(weightless)):
        key = next((key for key in LABELS if isinstance(example.get(key), Tensor)), None)
        if key is None or not example[key].ndim or example[key].is_floating_point():
            continue
        # With every label and every mask set, what is missing from the loss is the model's doing.
        shape = example[key].shape
        masks = [k for k, v in example.items() if "mask" in k and getattr(v, "shape", 0) == shape]
        full = {**example, **{name: torch.ones_like(example[name]) for name in (key, *masks)}}
        if (targets := loss_targets(weightless, full)) is not None:
            return _labelling(weightless, full, key, masks, targets)
    return None


def _labelling(
    weightless: nn.Module, full: Mapping[str, Any], key: str, masks: list[str], targets: Targets
) -> Labelling | None:
    shift, rest = divmod(full[key].numel() - targets.count, len(full[key]))
    if rest or shift not in (0, 1):
        return None

    def drops_labels(mask: str) -> bool:
        shorter = full[mask].clone()
        shorter[..., -1] = 0
        masked = loss_targets(weightless, {**full, mask: shorter})
        return masked is not None and masked.count < targets.count

    mask = next(filter(drops_labels, masks), None)
    return Labelling(key, shift, targets.ignore_index, mask)
