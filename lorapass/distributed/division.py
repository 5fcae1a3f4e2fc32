"""Find how a model's loss on a batch follows from its losses on the batch's parts, if it does.

A loss may be a mean over labels or over rows, or a sum. It may also weigh its terms itself, or mix
rows, as a router's balancing loss and a batch norm do. So a mimic of the model runs on a small
sample of the batch, whole and in parts, and a division is used only if it gives the same loss.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lorapass.capture.dynamo import first_line
from lorapass.capture.examples import LABELS
from lorapass.capture.mimicry import Mimic, varied
from lorapass.compiler.decisions import Decisions
from lorapass.conventions import IGNORED_LABEL
from lorapass.distributed.agreement import from_everyone
from lorapass.distributed.microbatches import (
    Batch,
    Division,
    keys_of_labels,
    microbatches_of,
    row_count,
    rows_of,
)
from lorapass.errors import PlanError
from lorapass.loss_output import find_loss, loss_in
from lorapass.notices import notice
from lorapass.passes.roles import Labelling
from lorapass.runtime.host import is_index_like

# The parts have 3, 3, 2 and 2 rows. Where labels may be missing, the second has none.
_ROWS, _PARTS, _UNLABELLED_ROWS = 10, 4, slice(3, 6)
_TOKENS, _MOST_UNCUT_TOKENS = 9, 256
_TOLERANCE = 5e-6
_PLAIN = (Tensor, int, float, str, type(None))


class UndividedError(Exception):
    """Carries the reason why no division is known to be exact."""


class Divisions:
    """What has been found for one model, for each kind of batch."""

    def __init__(self, decisions: Decisions) -> None:
        self._decisions = decisions
        self._found: dict[Hashable, Division | None] = {}

    def of(
        self, model: nn.Module, batch: Batch, make_twin: Callable[[], nn.Module]
    ) -> Division | None:
        """None if the batch must stay whole. A collective call."""
        plan = self._decisions.plan
        if plan.dp * plan.microbatches == 1 or row_count(batch) == 1:
            return None
        labellings = _labellings(batch, self._decisions.labelling)
        if (kind := _kind_of(model, batch, labellings)) not in self._found:
            found: Division | str
            try:
                found = self._find(Mimic(make_twin()), batch, labellings)
            except UndividedError as error:
                found = str(error)
            found = from_everyone(found)[0] if plan.world_size > 1 else found
            if isinstance(found, str):
                notice(
                    f"the batch runs whole, in spite of dp={plan.dp} and "
                    f"microbatches={plan.microbatches}: {found}"
                )
            self._found[kind] = None if isinstance(found, str) else found
        return self._found[kind]

    def _find(self, mimic: Mimic, batch: Batch, labellings: list[Labelling]) -> Division:
        if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(dict(batch))):
            raise UndividedError("it holds objects that have no rows")
        keys = keys_of_labels(batch, labellings[0]) if labellings else []
        sample, output = _first_that_runs(mimic, batch, keys, labellings)
        if isinstance(getattr(output, "aux_loss", None), Tensor):
            raise UndividedError("the routers' balancing loss depends on all its rows together")
        whole = float(loss_in(output, batch))
        plan = dataclasses.replace(self._decisions.plan, dp=1, microbatches=_PARTS)
        for labelling in (*labellings, None):
            try:
                parts = microbatches_of(sample, plan, 0, Division(labelling))
                losses = [float(loss_in(mimic(part.batch, keys), batch)) for part in parts]
            except Exception:  # The model does not take such parts.
                continue
            mean = sum(part.weight * loss for part, loss in zip(parts, losses, strict=True))
            for total, is_sum in ((mean, False), (sum(losses), True)):
                if math.isclose(total, whole, rel_tol=_TOLERANCE):
                    return Division(labelling, is_sum)
        raise UndividedError(
            "its loss is no plain mean or sum over labels or rows, so parts would change it"
        )


@contextlib.contextmanager
def refusing_changed_losses(model: nn.Module, division: Division | None) -> Iterator[None]:
    """A mimic runs without the user's hooks, so a `division` holds for the model's own loss."""
    if division is None or not model._forward_hooks:
        yield
        return
    losses: list[Tensor | None] = []

    def compare(module: nn.Module, inputs: Any, output: Any) -> None:
        if find_loss(output) is not losses.pop():
            raise PlanError(
                "a forward hook replaces the model's loss, and dp and microbatches might change "
                "the result: leave them at 1, or compute the loss in the model's forward"
            )

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        losses.append(find_loss(output))

    with model.register_forward_hook(note, prepend=True), model.register_forward_hook(compare):
        yield


def _labellings(batch: Batch, known: Labelling | None) -> list[Labelling]:
    """The ways in which the loss may count labels, the likeliest first."""
    if known is not None:
        return [known] if is_index_like(batch.get(known.key)) else []
    key = next((key for key in LABELS if is_index_like(batch.get(key))), None)
    return [Labelling(key, shift, IGNORED_LABEL) for shift in (0, 1)] if key else []


def _kind_of(model: nn.Module, batch: Batch, labellings: list[Labelling]) -> Hashable:
    """What may change the form of the loss, and what a sample takes over from its batch."""
    rows, ignored = row_count(batch), labellings[0].ignore_index if labellings else IGNORED_LABEL

    def kind(key: str, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool | str) else type(value)
        form = value.ndim, value.dtype, value.shape[:1] == (rows,)
        if not is_index_like(value) or not value.numel():
            return form
        return form, _has_gaps(key, value, ignored), bool(value.min() == value.max())

    settings = {**vars(model), **getattr(getattr(model, "config", None), "__dict__", {})}
    return (
        frozenset((key, kind(key, value)) for key, value in batch.items()),
        frozenset((name, value) for name, value in settings.items() if type(value) is bool),
        tuple((id(module), module.training) for module in model.modules()),
    )


def _has_gaps(key: str, values: Tensor, ignored: int) -> bool:
    return bool((values == (0 if "mask" in key else ignored)).any())


def _first_that_runs(
    mimic: Mimic, batch: Batch, keys: list[str], labellings: list[Labelling]
) -> tuple[Batch, Any]:
    """A sample, and the mimic's output for it. It holds each label that the model singles out."""
    reason, ignored = "", labellings[0].ignore_index if labellings else IGNORED_LABEL
    for source, tokens in _reductions(batch):
        try:
            output = mimic(sample := _sample(source, tokens, keys, ignored, []), keys)
            if special := sorted(value for value in mimic.compared_values if value >= 0):
                output = mimic(sample := _sample(source, tokens, keys, ignored, special), keys)
        except Exception as error:
            reason = reason or first_line(error)
        else:
            return sample, output
    raise UndividedError(f"a dry run on some of its rows fails ({reason})")


def _reductions(batch: Batch) -> Iterator[tuple[Batch, int]]:
    """Batches to sample, and how many tokens of a row to keep. Images may need all of theirs."""
    yield batch, _TOKENS
    if max(_lengths(batch), default=0) <= _MOST_UNCUT_TOKENS:
        yield batch, _MOST_UNCUT_TOKENS
    yield {key: value for key, value in batch.items() if getattr(value, "ndim", 0) < 3}, _TOKENS


def _lengths(batch: Batch) -> set[int]:
    return {value.shape[1] for value in batch.values() if is_index_like(value) and value.ndim == 2}


def _sample(batch: Batch, tokens: int, keys: list[str], ignored: int, special: list[int]) -> Batch:
    """On the host, with rows that differ in whatever the batch's rows could differ in."""
    generator, total = torch.Generator().manual_seed(0), row_count(batch)
    rows = torch.arange(_ROWS) * max(total // _ROWS, 1) % total
    places = {n: _places(n, tokens, generator) for n in sorted(_lengths(batch)) if n > tokens}
    sample = {}
    for key, whole in batch.items():
        value = sample[key] = rows_of(whole, rows, total)
        if not isinstance(value, Tensor):
            continue
        value, has_rows = value.detach().cpu(), whole.shape[:1] == (total,)
        if value.ndim > 1 and value.shape[1] in places:
            chosen = places[value.shape[1]]
            value = value[torch.arange(_ROWS)[:, None], chosen] if has_rows else value[:, chosen[0]]
        if value.is_floating_point():
            value = varied(value, generator)
        elif has_rows and key in keys:
            value = _labels(value, whole, ignored, special, generator)
        elif has_rows and value.ndim == 2 and "mask" in key and _has_gaps(key, whole, ignored):
            value = _ragged(value.shape).to(value.dtype)
        sample[key] = value
    return sample


def _places(length: int, count: int, generator: torch.Generator) -> Tensor:
    """For each row its first token, its last, and some between them."""
    order = torch.rand(_ROWS, length, generator=generator)
    order[:, 0] = order[:, -1] = -1
    return order.argsort(1)[:, :count].sort(1).values


def _ragged(shape: torch.Size) -> Tensor:
    return torch.arange(shape[1]) < (shape[1] - torch.arange(_ROWS)[:, None] * 3 % 5).clamp_min(1)


def _labels(
    sampled: Tensor, whole: Tensor, ignored: int, special: list[int], generator: torch.Generator
) -> Tensor:
    def at_random(share: float) -> Tensor:
        return torch.rand(sampled.shape, generator=generator) < share

    others = torch.randint(max(int(whole.max()), 1) + 1, sampled.shape, generator=generator)
    labels = others.to(sampled.dtype).where((sampled == ignored) | at_random(0.5), sampled)
    if (whole == ignored).any():
        labels[at_random(0.25)] = labels[_UNLABELLED_ROWS] = ignored
    # Whatever chance has given, there are two classes, and the special ones are in one part.
    labels = labels.contiguous()
    labels.view(_ROWS, -1)[-2:, -1] = torch.arange(2)
    for index, value in enumerate(special):
        labels[:2].view(-1)[index :: len(special)] = value
    return labels
