"""The two kinds of loss that a step can have: the model's own, and one of its log-probabilities."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.conventions import IGNORED_LABEL
from lorapass.distributed.agreement import from_everyone
from lorapass.errors import DataError, LorapassError, PlanError, RunError
from lorapass.execution.compiled_model import CompiledModel
from lorapass.execution.plain_model import labelling_of
from lorapass.execution.scoring import Scoring
from lorapass.microbatching.batch_devices import on_device
from lorapass.microbatching.groups import microbatches_of_groups, part_of
from lorapass.microbatching.microbatches import (
    SHIFTED_LABELS,
    Batch,
    Division,
    Microbatch,
    microbatches_of,
)
from lorapass.microbatching.model_arguments import model_arguments
from lorapass.runtime.random.dropout_keys import Rows
from lorapass.utils.loss_output import loss_in
from lorapass.utils.text import first_line

LossFunction = Callable[[Tensor, Batch], Tensor]

# Whether a user's loss is running. Only the ranks that have its rows are there.
is_in_loss = contextvars.ContextVar("is_in_loss", default=False)


class ModelLoss:
    """The loss that the model returns. The methods are those of every criterion, in their order."""

    scoring: Scoring | None = None
    # Whether it has given gradients to tensors of its own.
    trains_others = False

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled

    def inputs_of(self, batch: Batch) -> Batch:
        """The model's arguments for a whole batch."""
        if not self._has_a_target(batch):
            raise DataError("the batch has no labelled token, so its mean loss is undefined")
        return batch

    def for_trial(self) -> "ModelLoss":
        """A criterion that runs the same graph on any labels, and none of the user's code."""
        return self

    def divide(self, inputs: Batch, division: Division | None) -> list[Microbatch]:
        """This replica's micro-batches."""
        plan, replica = self._compiled.decisions.plan, self._compiled.mesh.coordinate.dp
        if not plan.divides_batches:
            return [Microbatch(inputs, Rows(), 1)]
        return microbatches_of(inputs, plan, replica, division)

    def call(self, model: nn.Module, inputs: Batch) -> Any:
        return model(**inputs)

    def result_in(self, output: Any, inputs: Batch) -> Tensor:
        """The tensor of a call's output from which its loss follows."""
        return loss_in(output, inputs)

    def loss_of(self, result: Tensor, microbatch: Microbatch) -> Tensor:
        return result

    def finish(self) -> None:
        """End a pass over the batch, on all ranks."""

    def _has_a_target(self, batch: Batch) -> bool:
        """False only if the loss is known to count none of the labels."""
        shifted = batch.get(SHIFTED_LABELS)
        labels = batch.get("labels") if shifted is None else shifted
        if not isinstance(labels, Tensor):
            return True
        counts = labels != IGNORED_LABEL
        has_later_places = shifted is None and labels.ndim == 2 and labels.shape[1] > 1
        if has_later_places and not counts[:, 1:].any():
            labelling = labelling_of(self._compiled)
            if labelling is not None and labelling.shift:  # Nothing predicts a row's first token.
                return False
        return bool(counts.any())


class ScoreLoss(ModelLoss):
    """The mean of `function(logprobs, part)`, which gives a value for each `group` rows.

    After a step, every rank has the whole batch's `scores`, as `Scoring.by_label` gives them.
    """

    scoring: Scoring
    scores: Tensor

    def __init__(
        self, compiled: CompiledModel, function: LossFunction, group: int = 1, **options: Any
    ) -> None:
        super().__init__(compiled)
        if not callable(function):
            raise PlanError(f"loss={function!r} is invalid: it must be a function")
        if type(group) is not int or group < 1:
            raise PlanError(f"group={group!r} is invalid: it must be a number of rows from 1")
        self.scoring = Scoring.of(compiled.model, labelling_of(compiled), **options)
        self._function, self._group, self._options = function, group, options
        self._batch: Batch | None = None
        self._failure: Exception | None = None
        self._is_divided = False

    def inputs_of(self, batch: Batch) -> Batch:
        if (rows := len(self.scoring.labels_in(batch))) % self._group or not rows:
            raise DataError(f"the batch has {rows} rows, which make no groups of {self._group}")
        self._batch = batch
        return model_arguments(self._compiled.model, self._compiled.decisions, batch)

    def for_trial(self) -> "ScoreLoss":
        return ScoreLoss(self._compiled, lambda logprobs, _: -logprobs.mean(1), **self._options)

    def divide(self, inputs: Batch, division: Division | None) -> list[Microbatch]:
        compiled, (rows, tokens) = self._compiled, self.scoring.labels_in(inputs).shape
        plan, columns = compiled.decisions.plan, 1 + len(self.scoring.statistics)
        self.scores = torch.zeros(
            rows, tokens, columns, dtype=torch.float32, device=compiled.device
        )
        self._is_divided = division is not None
        if division is None:
            return [Microbatch(inputs, Rows(0, rows), 1 / plan.dp)]
        return microbatches_of_groups(inputs, rows, self._group, plan, compiled.mesh.coordinate.dp)

    def call(self, model: nn.Module, inputs: Batch) -> Any:
        return self._compiled.score(model, self.scoring, inputs)

    def result_in(self, output: Any, inputs: Batch) -> Tensor:
        return output[0]

    def loss_of(self, result: Tensor, microbatch: Microbatch) -> Tensor:
        first, count = microbatch.rows.first, microbatch.rows.size - microbatch.padding
        span, scores = slice(first, first + count), self.scoring.by_label(result, microbatch.batch)
        self.scores[span] = scores.detach()[:count]
        part = part_of(self._batch or {}, span, len(self.scores), self._group)
        with self._deferring_failure():
            return self._values(scores[:count, :, 0], on_device(part, result.device)).mean()
        return 0 * result.sum()

    def finish(self) -> None:
        mesh, failure = self._compiled.mesh, self._failure
        if self._compiled.decisions.plan.world_size > 1:
            others = from_everyone(failure and _for_other_ranks(failure))
            if failure := failure or next(filter(None, others), None):
                raise failure
        for group in filter(None, (mesh.pp, mesh.dp if self._is_divided else None)):
            self.scores = group.all_reduce(self.scores)

    def _values(self, logprobs: Tensor, part: Batch) -> Tensor:
        token = is_in_loss.set(True)
        try:
            values = self._function(logprobs.contiguous(), part)
        finally:
            is_in_loss.reset(token)
        count = len(logprobs) // self._group
        if not isinstance(values, Tensor) or values.numel() != count:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise DataError(
                f"the loss returned {found} for {len(logprobs)} rows, but with "
                f"group={self._group} it must return a tensor of {count} values, one for each group"
            )
        if logprobs.requires_grad and not values.requires_grad:
            raise DataError("the loss has no gradient: it must be computed from its first argument")
        self.trains_others = self.trains_others or _has_other_leaves(values, logprobs)
        return values.float()

    @contextlib.contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        """Other ranks wait for this one, so it goes on until `finish` can tell them."""
        try:
            yield
        except Exception as error:
            if self._compiled.decisions.plan.world_size == 1:
                raise
            self._failure = self._failure or error


def _has_other_leaves(values: Tensor, logprobs: Tensor) -> bool:
    """Whether a gradient of the `values` reaches some tensor without passing the `logprobs`."""
    seen, waiting = {logprobs.grad_fn, None}, [values.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen and node is not None:
            if not node.next_functions:
                return True
            seen.add(node)
            waiting += (source for source, _ in node.next_functions)
    return False


def _for_other_ranks(error: Exception) -> LorapassError:
    if isinstance(error, LorapassError):
        return error
    return RunError(f"the loss failed on another rank: {type(error).__name__}: {first_line(error)}")
