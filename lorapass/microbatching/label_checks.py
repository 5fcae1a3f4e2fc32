"""Name what is wrong with a batch's tokens, where torch would be silent or speak of its own ops."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from lorapass.capture.labels import Labelling
from lorapass.errors import DataError
from lorapass.microbatching.microbatches import Batch

# What torch's cross-entropy says, and what that means for the batch.
_CAUSES = {
    r"Target (-?\d+) is out of bounds": r"label \1 is outside the model's classes",
    r"Expected input batch_size \((\d+)\) to match target batch_size \((\d+)\)": (
        r"the labels have the wrong shape: the loss got \2 of them for \1 predictions"
    ),
    r"expected target dtype to be Long or Byte, but got (\w+)": r"the labels must be int64, not \1",
}


def check_token_types(batch: Batch) -> None:
    """Refuse ids, masks and labels that are no tensors, as a tokenizer gives them by default."""
    for key in ("input_ids", "attention_mask", "labels"):
        value = first = batch.get(key)
        while isinstance(first, list | tuple | np.ndarray) and len(first):
            first = first[0]
        # A detector's labels are dicts, and some models take a mask for each kind of layer.
        may_be_nested = key != "input_ids" and not isinstance(first, numbers.Number)
        if not (isinstance(value, Tensor | None) or may_be_nested):
            raise DataError(
                f"{key} is of type {type(value).__name__}, and must be a tensor: use torch.tensor, "
                'or pass return_tensors="pt" to the tokenizer'
            )


def check_label_shape(batch: Batch, labelling: Callable[[], Labelling | None]) -> None:
    """Refuse labels that a transformers model would flatten, and pair with the wrong tokens.

    It reads only shapes, and asks for the `labelling` only if those look wrong.
    """
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.ndim == 2):
        return
    has_other_rows = labels.ndim == 2 and len(labels) != len(ids)
    is_reshaped = labels.numel() == ids.numel() and labels.shape[-1:] != ids.shape[-1:]
    if has_other_rows or (is_reshaped and (found := labelling()) and found.shift):
        raise DataError(
            f"the labels have the wrong shape: {tuple(labels.shape)}, for input_ids of "
            f"{tuple(ids.shape)}"
        )


@contextlib.contextmanager
def explaining_bad_labels() -> Iterator[None]:
    """Turn torch's refusal of some labels into a `DataError`. The fused loss raises its own."""
    try:
        yield
    except (IndexError, ValueError, RuntimeError) as error:
        for pattern, cause in _CAUSES.items():
            if found := re.match(pattern, str(error)):
                raise DataError(found.expand(cause)) from error
        raise
