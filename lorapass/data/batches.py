"""Which rows each step trains on, and their padded tensors."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lorapass.chat.images import with_image_tensors, with_row_images
from lorapass.conventions import IGNORED_LABEL
from lorapass.data.examples import Examples

Batch = dict[str, Any]


def training_batches(
    examples: Examples, batch_size: int, seed: int, first_step: int = 1
) -> Iterator[Batch]:
    """The endless stream of batches that `lorapass train` takes, from `first_step` on.

    Args:
        examples: The rows, from `load_examples`.
        batch_size: Rows in a batch. An epoch's last batch may have fewer.
        seed: With the epoch's number, it decides the order of the rows.
        first_step: The step to begin with, counted from 1.

    Example:
        >>> batch = next(training_batches(examples, batch_size=4, seed=0))
        >>> model(**batch).loss.backward()
    """
    for step in itertools.count(first_step):
        rows = rows_of_step(step, len(examples), batch_size, seed)
        yield with_image_tensors(collate(examples, rows))


def evaluation_batches(examples: Examples, batch_size: int) -> Iterator[Batch]:
    """Batches with every row once, longest first, so that little is padding.

    Args:
        examples: The rows, from `load_examples`.
        batch_size: Rows in a batch. The last may have fewer.

    Example:
        >>> losses = [lorapass.evaluate(model, each) for each in evaluation_batches(examples, 4)]
    """
    order = np.argsort(-np.diff(examples.bounds), kind="stable")
    for first in range(0, len(order), batch_size):
        yield collate(examples, order[first : first + batch_size])


def rows_of_step(step: int, rows: int, batch_size: int, seed: int) -> NDArray[np.int64]:
    """The rows of a step's batch, counting steps from 1. Each epoch takes every row once."""
    epoch, batch = divmod(step - 1, math.ceil(rows / batch_size))
    return _epoch_order(seed, epoch, rows)[batch * batch_size : (batch + 1) * batch_size].copy()


def collate(examples: Examples, rows: Iterable[int]) -> Batch:
    """Right-padded `input_ids`, `attention_mask` and unshifted `labels`, and the rows' images."""
    rows = list(rows)
    chosen = [examples[row] for row in rows]
    shape = (len(chosen), max(len(tokens) for tokens, _ in chosen))
    ids = np.full(shape, examples.pad_id, np.int64)
    mask = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED_LABEL, np.int64)
    for row, (tokens, trained) in enumerate(chosen):
        ids[row, : len(tokens)] = tokens
        mask[row, : len(tokens)] = 1
        labels[row, : len(tokens)] = np.where(trained, tokens, IGNORED_LABEL)
    arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    batch: Batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
    return with_row_images(batch, [examples.images_of(row) for row in rows])


def label_count(batch: Batch) -> int:
    """How many tokens the batch's loss is the mean of."""
    return int((batch["labels"][:, 1:] != IGNORED_LABEL).sum())


@functools.lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    # numpy keeps a bit generator's raw stream across versions, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(rows), kind="stable")
