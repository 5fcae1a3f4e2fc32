"""A call of a model that returns each label's loss in the place of its output.

The model's own code forms the logits, with whatever scale or cap it has, and a cross-entropy
without reduction follows in the same trace. The passes then fuse the two as they do any loss.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lorapass.runtime.ops.loss.statistics  # noqa: F401  (It defines the op below.)
from lorapass.capture.labels import Labelling
from lorapass.conventions import IGNORED_LABEL
from lorapass.errors import DataError, ModelError, PlanError
from lorapass.microbatching.microbatches import SHIFTED_LABELS, Batch
from lorapass.utils.wrapped_models import is_pretrained

# The keyword under which a `Scoring` passes through whatever wraps the model's `forward`.
SCORING = "lorapass_scoring"
_losses_and_statistics = torch.ops.lorapass.losses_and_statistics.default
_FOR_THE_LOSS = (SHIFTED_LABELS, "num_items_in_batch", "logits_to_keep")


@dataclass(frozen=True)
class Scoring:
    """What is asked for each label. Each distinct request has a trace of its own.

    Attributes:
        key: The argument that holds the labels.
        shift: 1 if each label is predicted at the place before its own, and else 0.
        needs_labels: Whether the model reads them for more than its loss, as a decoder may.
        temperature: What the logits are divided by.
        statistics: Names from `runtime/ops/loss/statistics.py`.
        with_router_logits: Whether the model's are returned too.
    """

    key: str
    shift: int
    needs_labels: bool
    temperature: float = 1.0
    statistics: tuple[str, ...] = ()
    with_router_logits: bool = False

    @staticmethod
    def of(model: nn.Module, labelling: Labelling | None, **options: Any) -> "Scoring":
        if labelling is None or labelling.ignore_index != IGNORED_LABEL:
            raise ModelError(
                f"this {type(model).__name__} computes no cross-entropy of its labels that ignores "
                f"{IGNORED_LABEL}, so lorapass cannot tell which logits belong to each label"
            )
        temperature = options.get("temperature", 1)
        if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
            raise PlanError(f"{temperature=} is invalid: it must be a finite number above 0")
        is_causal = labelling.shift == 1 and is_pretrained(model)
        return Scoring(labelling.key, labelling.shift, not is_causal, **options)

    def labels_in(self, batch: Batch) -> Tensor:
        labels = batch.get(SHIFTED_LABELS)
        labels = batch.get(self.key) if labels is None else labels
        if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.dtype != torch.int64:
            raise DataError(f"the batch needs {self.key!r}: an int64 tensor of rows by tokens")
        return labels

    def shift_in(self, batch: Batch) -> int:
        return self.shift if batch.get(SHIFTED_LABELS) is None else 0

    def around(self, forward: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
        """A function of the same arguments, to trace. It returns flat losses, and router logits."""
        withheld = () if self.needs_labels else (self.key, *_FOR_THE_LOSS)

        def scored(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
            output = forward(*args, **{k: v for k, v in kwargs.items() if k not in withheld})
            routers = getattr(output, "router_logits", None) if self.with_router_logits else None
            return self._losses(_logits_in(output), kwargs), routers

        return scored

    def by_label(self, losses: Tensor, batch: Batch) -> Tensor:
        """`[rows, tokens, 1 + statistics]`: each label's log-probability and statistics."""
        scores = losses.view(*self.labels_in(batch).shape, 1 + len(self.statistics))
        scores = torch.cat([0 - scores[..., :1], scores[..., 1:]], 2)  # Unlike -x, never -0.
        return F.pad(scores[:, :-1], (0, 0, 1, 0)) if self.shift_in(batch) else scores

    def _losses(self, logits: Tensor, batch: Batch) -> Tensor:
        labels = self.labels_in(batch)
        if self.shift_in(batch):
            labels = F.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:]
        logits = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
        if self.statistics:
            return _losses_and_statistics(logits, labels, " ".join(self.statistics))
        return F.cross_entropy(logits, labels, reduction="none")


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        candidates = [output.get("logits")]
    elif isinstance(output, tuple | list):
        candidates = list(output)
    else:
        candidates = [getattr(output, "logits", output)]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.ndim > 1:
            return candidate
    raise ModelError("the model returns no logits, from which its labels could be scored")
