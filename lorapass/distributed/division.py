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

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lorapass.capture.dynamo import first_line
from lorapass.capture.examples import LABELS
from lorapass.capture.mimicry import Mimic
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.huggingface import training_defaults
from lorapass.conventions import IGNORED_LABEL
from lorapass.distributed.agreement import from_everyone
from lorapass.distributed.batch_samples import (
    PARTS,
    has_gaps,
    has_ignored_labels,
    samples_of,
    with_values,
)
from lorapass.distributed.microbatches import (
    Batch,
    Division,
    microbatches_of,
    row_count,
)
from lorapass.errors import ModelError, PlanError
from lorapass.loss_output import find_loss, loss_in
from lorapass.notices import notice
from lorapass.passes.roles import Labelling
from lorapass.runtime.host import is_index_like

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
                as_called = {**batch, **training_defaults(model, batch)}
                found = self._find(Mimic(make_twin()), as_called, labellings)
            except (UndividedError, ModelError) as error:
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
        sample, output = _first_that_runs(mimic, batch, labellings[0] if labellings else None)
        if isinstance(getattr(output, "aux_loss", None), Tensor):
            raise UndividedError("the routers' balancing loss depends on all its rows together")
        whole = float(loss_in(output, batch))
        plan = dataclasses.replace(self._decisions.plan, dp=1, microbatches=PARTS)
        for labelling in (*labellings, None):
            try:
                parts = microbatches_of(sample, plan, 0, Division(labelling))
                losses = [float(loss_in(mimic(part.batch), batch)) for part in parts]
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
    keys = (*LABELS, *(key for key, value in batch.items() if has_ignored_labels(value)))
    key = next((key for key in keys if is_index_like(batch.get(key))), None)
    return [Labelling(key, shift, IGNORED_LABEL) for shift in (0, 1)] if key else []


def _kind_of(model: nn.Module, batch: Batch, labellings: list[Labelling]) -> Hashable:
    """What may change the form of the loss, and what a sample takes over from its batch."""
    rows, ignored = row_count(batch), labellings[0].ignore_index if labellings else IGNORED_LABEL

    def kind(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool | str) else type(value)
        form = value.ndim, value.dtype, value.shape[:1] == (rows,)
        if not is_index_like(value) or not value.numel():
            return form
        return form, has_gaps(key, value, ignored), bool(value.min() == value.max())

    settings = {**vars(model), **getattr(getattr(model, "config", None), "__dict__", {})}
    return (
        frozenset((key, kind(key, value)) for key, value in batch.items()),
        frozenset((name, value) for name, value in settings.items() if type(value) is bool),
        tuple((id(module), module.training) for module in model.modules()),
    )


def _first_that_runs(mimic: Mimic, batch: Batch, labelling: Labelling | None) -> tuple[Batch, Any]:
    """A sample, and the mimic's output for it. It has each value that the model singles out."""
    reason = ""
    for sample in samples_of(batch, labelling):
        try:
            output = mimic(sample)
        except Exception as error:
            reason = reason or first_line(error)
            continue
        for key, values in list(mimic.singled_out.items()):
            if (marked := with_values(sample, key, values)) is not None:
                # What the model refuses, such as an image's token without it, no batch will hold.
                with contextlib.suppress(Exception):
                    sample, output = marked, mimic(marked)
        return sample, output
    raise UndividedError(f"a dry run on some of its rows fails ({reason})")
