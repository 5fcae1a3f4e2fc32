"""Find how a model's loss on a batch follows from its losses on the batch's parts, if it does.

A loss may be a mean over labels or over rows, or a sum. It may also weigh its terms itself, or mix
rows, as a router's balancing loss and a batch norm do. So a weightless copy of the model runs on a
small sample of the batch, whole and in parts, and only a division with the same loss is used.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.capture.example_inputs import LABELS
from lorapass.capture.labels import Labelling
from lorapass.capture.synthetic_run import SyntheticRun
from lorapass.capture.transformers_calls import training_defaults
from lorapass.chat.images import without_row_images
from lorapass.conventions import IGNORED_LABEL
from lorapass.decide.decisions import Decisions
from lorapass.distributed.agreement import failing_together, from_everyone
from lorapass.errors import ModelError
from lorapass.microbatching.batch_samples import (
    PARTS,
    has_gaps,
    has_ignored_labels,
    samples_of,
    with_values,
)
from lorapass.microbatching.dropout_check import InputRecorder, misplaced_site
from lorapass.microbatching.hook_effects import changing_hooks, hooks_of_submodules
from lorapass.microbatching.image_checks import image_fallback_reason
from lorapass.microbatching.microbatches import Batch, Division, microbatches_of, row_count, rows_of
from lorapass.notices import notice
from lorapass.runtime.memory.glibc import return_freed_pages
from lorapass.runtime.memory.host_copies import is_index_like
from lorapass.runtime.torch_internals import tree_leaves
from lorapass.utils.loss_output import loss_in
from lorapass.utils.text import first_line

_TOLERANCE = 5e-6
_PLAIN = (Tensor, int, float, str, type(None))

# Pairs of a batch's key and a way in which its values differ.
_Variety = frozenset[tuple[str, str]]


class UndividedError(Exception):
    """Carries the reason why no division is known to be exact."""


class Divisions:
    """A model's cache of how its loss divides, by batch signature, and of what its hooks do."""

    def __init__(self, decisions: Decisions) -> None:
        self._decisions = decisions
        self._found: dict[Hashable, dict[_Variety, Division | str]] = {}
        self._changes_values: dict[int, bool] = {}

    def of(
        self,
        model: nn.Module,
        batch: Batch,
        make_weightless: Callable[[], nn.Module],
        run_untraced: Callable[[Batch], Any],
    ) -> Division | None:
        """How this batch's loss divides, or None if it must stay whole. A collective call."""
        plan = self._decisions.plan
        if plan.dp * plan.microbatches == 1 or row_count(batch) == 1:
            return None
        for_images = image_fallback_reason(model, self._decisions, batch)
        found = for_images or self._of_text(model, without_row_images(batch), make_weightless)
        if isinstance(found, Division):
            found = self._hook_fallback_reason(model, batch, run_untraced) or found
        if isinstance(found, Division):
            return found
        notice(
            f"the batch runs whole, in spite of dp={plan.dp} and "
            f"microbatches={plan.microbatches}: {found}. The result is exact, but these settings "
            "save no time or memory: use a smaller batch if it does not fit"
        )
        return None

    def _of_text(
        self, model: nn.Module, batch: Batch, make_weightless: Callable[[], nn.Module]
    ) -> Division | str:
        """The division, or why there is none. The first rank alone tries each kind of batch."""
        labellings = _labellings(batch, self._decisions.labelling)
        tried = self._found.setdefault(_batch_signature(model, batch), {})
        variety = _variety_of(batch, labellings)
        for earlier, outcome in tried.items():
            # What divides batches with padding also divides one that happens to have none.
            if variety == earlier or (variety < earlier and isinstance(outcome, Division)):
                return outcome
        is_distributed = self._decisions.plan.world_size > 1
        found: Division | str = ""
        with failing_together(is_distributed):
            if not any(self._decisions.coordinate):
                try:
                    as_called = {**batch, **training_defaults(model, batch)}
                    found = self._find(make_weightless(), as_called, labellings)
                except (UndividedError, ModelError) as error:
                    found = str(error)
                return_freed_pages()  # A step's activations come from a heap of their own.
        tried[variety] = from_everyone(found)[0] if is_distributed else found
        return tried[variety]

    def _find(self, weightless: nn.Module, batch: Batch, labellings: list[Labelling]) -> Division:
        if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(dict(batch))):
            raise UndividedError("it holds objects that have no rows")
        if weightless.training and self._decisions.drops_for_experts:
            raise UndividedError("parts would change the masks of the experts' adapter dropout")
        plan = dataclasses.replace(self._decisions.plan, dp=1, microbatches=PARTS)
        dropping = [
            s for s in self._decisions.sites if s.rank and plan.dropout and weightless.training
        ]
        synthetic_run, recorder = SyntheticRun(weightless), InputRecorder(weightless, dropping)
        sample = _first_that_runs(synthetic_run, batch, labellings[0] if labellings else None)
        output, inputs = synthetic_run(sample), recorder.latest
        if isinstance(getattr(output, "aux_loss", None), Tensor):
            raise UndividedError("the routers' balancing loss depends on all its rows together")
        whole = float(loss_in(output, batch))
        del output  # Its logits are large.
        for labelling in (*labellings, None):
            losses, misplaced = [], None
            try:
                parts = microbatches_of(sample, plan, 0, Division(labelling))
                for part in parts:
                    losses.append(float(loss_in(synthetic_run(part.batch), batch)))
                    misplaced = misplaced or misplaced_site(inputs, recorder.latest, part)
            except Exception:  # The model does not take such parts.
                continue
            mean = sum(part.weight * loss for part, loss in zip(parts, losses, strict=True))
            for total, is_sum in ((mean, False), (sum(losses), True)):
                if not math.isclose(total, whole, rel_tol=_TOLERANCE):
                    continue
                if misplaced:
                    raise UndividedError(f"parts would change the dropout masks of {misplaced}")
                return Division(labelling, is_sum)
        raise UndividedError(
            "its loss is no plain mean or sum over labels or rows, so parts would change it"
        )

    def _hook_fallback_reason(
        self, model: nn.Module, batch: Batch, run_untraced: Callable[[Batch], Any]
    ) -> str | None:
        """Why a user's hook keeps the batch whole, if one does.

        A dry run has no hooks, so each new one is watched once, on a real row.
        """
        plan, hooks = self._decisions.plan, hooks_of_submodules(model)
        new = [hook for hook in hooks if hook.key not in self._changes_values]
        # Ranks that share a model run together, though a hook may be on one alone.
        if any(from_everyone(bool(new)) if plan.tp * plan.pp > 1 else new):
            if plan.pp > 1:
                return "a hook on a submodule might mix its rows, and a pipeline cannot try that"
            row = {key: rows_of(v, torch.arange(1), row_count(batch)) for key, v in batch.items()}
            changing = changing_hooks(new, lambda: run_untraced(row))
            self._changes_values.update((hook.key, hook.key in changing) for hook in new)
        path = next((hook.path for hook in hooks if self._changes_values[hook.key]), None)
        return path and f"a hook on {path} changes values, and might mix its rows"


def _labellings(batch: Batch, known: Labelling | None) -> list[Labelling]:
    """The ways in which the loss may count labels, the likeliest first."""
    if known is not None:
        return [known] if is_index_like(batch.get(known.key)) else []
    keys = (*LABELS, *(key for key, value in batch.items() if has_ignored_labels(value)))
    key = next((key for key in keys if is_index_like(batch.get(key))), None)
    return [Labelling(key, shift, IGNORED_LABEL) for shift in (0, 1)] if key else []


def _batch_signature(model: nn.Module, batch: Batch) -> Hashable:
    """What may change the form of the loss."""
    rows = row_count(batch)

    def signature(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool | str) else type(value)
        return value.ndim, value.dtype, value.shape[:1] == (rows,)

    settings = {**vars(model), **getattr(getattr(model, "config", None), "__dict__", {})}
    return (
        frozenset((key, signature(value)) for key, value in batch.items()),
        frozenset((name, value) for name, value in settings.items() if type(value) is bool),
        tuple((id(module), module.training) for module in model.modules()),
    )


def _variety_of(batch: Batch, labellings: list[Labelling]) -> _Variety:
    """What a sample takes over from its batch's ids, masks and labels."""
    ignored = labellings[0].ignore_index if labellings else IGNORED_LABEL
    indices = {key: value for key, value in batch.items() if is_index_like(value) and value.numel()}
    gaps = {(key, "gaps") for key, value in indices.items() if has_gaps(key, value, ignored)}
    several = {(key, "values") for key, value in indices.items() if value.min() != value.max()}
    return frozenset(gaps | several)


def _first_that_runs(
    synthetic_run: SyntheticRun, batch: Batch, labelling: Labelling | None
) -> Batch:
    """A sample that has each value that the model singles out."""
    reason = ""
    for sample in samples_of(batch, labelling):
        try:
            synthetic_run(sample)
        except Exception as error:
            reason = reason or first_line(error)
            continue
        for key, values in list(synthetic_run.singled_out.items()):
            if (marked := with_values(sample, key, values)) is not None:
                # What the model refuses, such as an image's token without it, no batch will hold.
                with contextlib.suppress(Exception):
                    synthetic_run(marked)
                    sample = marked
        return sample
    raise UndividedError(f"a dry run on some of its rows fails ({reason})")
