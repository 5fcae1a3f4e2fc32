"""Small samples of a batch, on the host, whose rows differ in all that its rows could differ in."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from lorapass.capture.labels import Labelling
from lorapass.capture.synthetic_run import varied
from lorapass.conventions import IGNORED_LABEL
from lorapass.microbatching.microbatches import Batch, keys_of_labels, row_count, rows_of
from lorapass.runtime.memory.host_copies import is_index_like

# The parts have 3, 3, 2 and 2 rows. Where labels may be missing, the second has none.
PARTS, _ROWS, _UNLABELLED_ROWS = 4, 10, slice(3, 6)
_TOKENS, _MOST_UNCUT_TOKENS = 9, 256


def samples_of(batch: Batch, labelling: Labelling | None) -> Iterator[Batch]:
    """Samples to try in turn: a few tokens of each row, all tokens, and the text alone.

    The later ones are for images, which need their own tokens.
    """
    yield _sample(batch, _TOKENS, labelling)
    if max(_lengths(batch), default=0) <= _MOST_UNCUT_TOKENS:
        yield _sample(batch, _MOST_UNCUT_TOKENS, labelling)
    text = {key: value for key, value in batch.items() if getattr(value, "ndim", 0) < 3}
    if _lengths(text) and len(text) < len(batch):
        yield _sample(text, _TOKENS, labelling)


def with_values(sample: Batch, key: str, values: Collection[int]) -> Batch | None:
    """The sample with `values` under `key` in its first part. None if there are none to add."""
    wanted = sorted(value for value in values if value >= 0)
    if not wanted or "mask" in key or key not in sample or sample[key].shape[:1] != (_ROWS,):
        return None
    marked = sample[key].clone(memory_format=torch.contiguous_format)
    for index, value in enumerate(wanted):
        marked[:2].view(-1)[index :: len(wanted) + 1] = value
    return {**sample, key: marked}


def has_gaps(key: str, values: Tensor, ignored: int) -> bool:
    """Whether a mask hides some tokens, or else some labels are `ignored`."""
    return bool((values == (0 if "mask" in key else ignored)).any())


def has_ignored_labels(value: Any) -> bool:
    return is_index_like(value) and value.is_signed() and bool((value == IGNORED_LABEL).any())


def _lengths(batch: Batch) -> set[int]:
    return {value.shape[1] for value in batch.values() if is_index_like(value) and value.ndim == 2}


def _sample(batch: Batch, tokens: int, labelling: Labelling | None) -> Batch:
    generator, total = torch.Generator().manual_seed(0), row_count(batch)
    rows = torch.arange(_ROWS) * max(total // _ROWS, 1) % total
    positions = {n: _positions(n, tokens, generator) for n in sorted(_lengths(batch)) if n > tokens}
    label_keys = keys_of_labels(batch, labelling) if labelling else []
    sample = {}
    for key, whole in batch.items():
        value = sample[key] = rows_of(whole, rows, total)
        if not isinstance(value, Tensor):
            continue
        value, has_rows = value.detach().cpu(), whole.shape[:1] == (total,)
        if value.ndim > 1 and value.shape[1] in positions:
            chosen = positions[value.shape[1]]
            value = value[torch.arange(_ROWS)[:, None], chosen] if has_rows else value[:, chosen[0]]
        if value.is_floating_point():
            value = varied(value, generator)
        elif has_rows and labelling and key in label_keys:
            value = _labels(value, whole, labelling.ignore_index, generator)
        elif has_rows and has_ignored_labels(whole):
            value = _labels(value, whole, IGNORED_LABEL, generator)
        elif has_rows and "mask" in key and is_index_like(whole) and not whole.all():
            value = _ragged_mask(value)
        sample[key] = value
    return sample


def _positions(length: int, count: int, generator: torch.Generator) -> Tensor:
    """Token positions for each row: its first, its last, and some between them."""
    order = torch.rand(_ROWS, length, generator=generator)
    order[:, 0] = order[:, -1] = -1
    return order.argsort(1)[:, :count].sort(1).values


def _ragged_mask(like: Tensor) -> Tensor:
    hidden = torch.arange(_ROWS) * 3 % 5
    if like.ndim == 1:
        return (hidden < 4).to(like.dtype)
    length = like.shape[1]
    return (torch.arange(length) < (length - hidden[:, None]).clamp_min(1)).to(like.dtype)


def _labels(sampled: Tensor, whole: Tensor, ignored: int, generator: torch.Generator) -> Tensor:
    def at_random(share: float) -> Tensor:
        return torch.rand(sampled.shape, generator=generator) < share

    others = torch.randint(max(int(whole.max()), 1) + 1, sampled.shape, generator=generator)
    labels = others.to(sampled.dtype).where((sampled == ignored) | at_random(0.5), sampled)
    labels = labels.contiguous()
    if (whole == ignored).any():
        labels[at_random(0.25)] = labels[_UNLABELLED_ROWS] = ignored
    # Whatever chance has given, there are two classes.
    labels.view(_ROWS, -1)[-2:, -1] = torch.arange(2)
    return labels
