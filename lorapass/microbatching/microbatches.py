"""Divide a batch by rows, among replicas and into micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.capture.labels import Labelling
from lorapass.config.plan import Plan
from lorapass.errors import DataError
from lorapass.runtime.core.spans import even_spans, length
from lorapass.runtime.memory.host_copies import to_device
from lorapass.runtime.random.dropout_keys import Rows

Batch = Mapping[str, Any]

# Given these, a transformers model takes them as the targets, unshifted.
SHIFTED_LABELS = "shift_labels"


@dataclass(frozen=True)
class Division:
    """How a loss divides: it is a mean, or a sum, over the labels of `labelling` or over rows."""

    labelling: Labelling | None
    is_sum: bool = False


@dataclass(frozen=True)
class Microbatch:
    """Some rows of a batch. The batch's loss is the sum of each one's, times its `weight`.

    Its last `padding` rows only give it the shape of the others.
    """

    batch: Batch
    rows: Rows
    weight: float
    padding: int = 0


def microbatches_of(
    batch: Batch, plan: Plan, replica: int, division: Division | None
) -> list[Microbatch]:
    """One replica's micro-batches, but those with no label. A pipeline's all have one shape.

    Without a `division`, each replica runs the whole batch.
    """
    if division is None:
        return [Microbatch(batch, Rows(0, row_count(batch)), 1 / plan.dp)]
    terms, label_keys, ignored = _terms_of_rows(batch, division.labelling)
    own = even_spans(len(terms), plan.dp)[replica]
    count = min(plan.microbatches, max(length(own), 1))
    if plan.pp > 1 and not label_keys:  # No label can mark a row as padding.
        count = max(n for n in range(1, count + 1) if length(own) % n == 0)
    spans = [slice(own.start + s.start, own.start + s.stop) for s in even_spans(length(own), count)]
    spans = [span for span in spans if terms[span].any()]
    microbatches = []
    for span in spans:
        size = max(map(length, spans)) if plan.pp > 1 else length(span)
        # Padding repeats the last row, so that it is valid input whatever the model expects.
        rows = torch.arange(span.start, span.start + size).clamp_max(span.stop - 1)
        part = {key: rows_of(value, rows, len(terms)) for key, value in batch.items()}
        for key in label_keys:
            part[key][length(span) :] = ignored
        share = int(terms[span].sum()) / int(terms.sum())
        weight = 1.0 if division.is_sum else share
        microbatches.append(Microbatch(part, Rows(span.start, size), weight, size - length(span)))
    return microbatches


def keys_of_labels(batch: Batch, labelling: Labelling) -> list[str]:
    """The batch's keys that hold labels. The last holds the loss's targets."""
    return [key for key in (labelling.key, SHIFTED_LABELS) if isinstance(batch.get(key), Tensor)]


def _terms_of_rows(batch: Batch, labelling: Labelling | None) -> tuple[Tensor, list[str], int]:
    """How many terms of the mean each row has; the keys with labels; and the label that is none."""
    if labelling is not None:
        keys = keys_of_labels(batch, labelling)
        counted = batch[keys[-1]] != labelling.ignore_index
        if labelling.mask is not None and batch.get(labelling.mask) is not None:
            counted = counted & batch[labelling.mask].bool()
        counted = counted.reshape(len(counted), -1)[:, labelling.shift if len(keys) == 1 else 0 :]
        if not counted.any():
            raise DataError("the batch has no labelled token, so its mean loss is undefined")
        return counted.sum(1).cpu(), keys, labelling.ignore_index
    return torch.ones(row_count(batch), dtype=torch.int64), [], 0


def row_count(batch: Batch) -> int:
    """A batch's number of rows: the first size that most of its tensors have."""
    sizes = [len(value) for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    if not sizes or not max(sizes):
        raise DataError("the batch has no rows to divide")
    return max(sizes, key=sizes.count)


def rows_of(value: Any, rows: Tensor, total: int) -> Any:
    if isinstance(value, Tensor) and value.shape[:1] == (total,):
        return value[to_device(rows, value.device)]
    return (
        [value[row] for row in rows] if isinstance(value, list) and len(value) == total else value
    )
