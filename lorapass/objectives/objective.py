"""What all objectives share: a step that prepares a batch, applies a loss and reports metrics."""

import contextlib
import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lorapass.api.criteria import ScoreLoss
from lorapass.api.logprobs import logprobs
from lorapass.api.step import checked_batch, run_step
from lorapass.conventions import IGNORED_LABEL
from lorapass.errors import DataError, PlanError
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.scoring import Scoring
from lorapass.microbatching.microbatches import Batch


class Outcome(NamedTuple):
    """The loss of a whole batch, and its metrics. Every rank gets the same."""

    loss: Tensor
    metrics: dict[str, float]


class Objective:
    """A loss of the labels' log-probabilities. A subclass writes `loss`, and what else it needs.

    Attributes:
        group: How many consecutive rows the loss takes together.
        statistics: What `metrics` wants of each label's distribution, such as "entropy".
        is_causal_only: Whether it takes each row for a prompt that is followed by its answer.
        disable_dropout: Whether a step runs without dropout, which would part a policy from its
            reference before it has learnt anything.
    """

    group: ClassVar[int] = 1
    statistics: ClassVar[tuple[str, ...]] = ()
    is_causal_only: ClassVar[bool] = False
    disable_dropout: bool = False
    temperature: float = 1.0

    @property
    def needs_reference(self) -> bool:
        """If so, `loss` finds the reference's log-probabilities in its rows, as "reference"."""
        return False

    @property
    def rows_per_example(self) -> int:
        return self.group

    def prepare(self, model: nn.Module, batch: Batch, reference: nn.Module | None) -> Batch:
        """The batch with what depends on all its rows, which `loss` may not see together."""
        return batch

    def loss(self, logprobs: Tensor, part: Batch) -> Tensor:
        """One value for each group of these rows, as for `lorapass.step`."""
        raise NotImplementedError

    def metrics(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Values for the whole prepared batch, which has the `statistics` too. Each is averaged."""
        return {}

    def step(self, model: nn.Module, batch: Batch, reference: nn.Module | None = None) -> Outcome:
        """As `lorapass.step`, with this objective.

        Args:
            model: From `transform` or `load`.
            batch: `input_ids`, `attention_mask` and `labels`, and what the objective asks for.
            reference: From `lorapass.reference`, if the objective `needs_reference`.
        """
        compiled = compiled_of(model)
        batch = checked_batch(compiled, batch)
        options = {"temperature": self.temperature, "statistics": self.statistics}
        criterion = ScoreLoss(compiled, self.loss, self.group, **options)
        self._check(criterion.scoring, model, batch, reference)
        with compiled.dropout.switched_off() if self.disable_dropout else contextlib.nullcontext():
            batch = self.prepare(model, batch, reference)
            if self.needs_reference and reference is not None:
                batch = {**batch, "reference": self.logprobs_of(reference, batch)}
            loss = run_step(model, batch, criterion)
        scores, *columns = criterion.scores.cpu().unbind(2)
        whole = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in batch.items()}
        found = self.metrics(scores, whole | dict(zip(self.statistics, columns, strict=True)))
        return Outcome(loss, {k: float(v.float().mean()) for k, v in found.items() if v.numel()})

    def evaluate(
        self, model: nn.Module, batch: Batch, reference: nn.Module | None = None
    ) -> Outcome:
        """What `step` would return, in eval mode and without gradients."""
        with compiled_of(model).in_eval_mode(), torch.no_grad():
            return self.step(model, batch, reference)

    def logprobs_of(self, model: nn.Module, batch: Batch) -> Tensor:
        """Log-probabilities that the loss takes as constants."""
        with compiled_of(model).in_eval_mode(), torch.no_grad():
            return logprobs(model, batch, temperature=self.temperature)

    def _check(
        self, scoring: Scoring, model: nn.Module, batch: Batch, reference: nn.Module | None
    ) -> None:
        name, count = type(self).__name__, self.rows_per_example
        rows = len(scoring.labels_in(batch))
        if self.is_causal_only and not (scoring.shift_in(batch) and "input_ids" in batch):
            raise DataError(f"{name} needs a causal model, with input_ids and unshifted labels")
        if self.needs_reference and (reference is None or reference is model):
            raise PlanError(f"{name} needs a reference: pass lorapass.reference(model), made once")
        if not rows or rows % count:
            raise DataError(f"the batch has {rows} rows, but {name} takes {count} for each example")


def labelled(batch: Batch) -> Tensor:
    """Flags for the labels that a causal model predicts: all but -100, and the first of a row."""
    flags = batch["labels"] != IGNORED_LABEL
    flags[:, 0] = False
    return flags


def real_tokens(batch: Batch) -> Tensor:
    """Flags for the tokens that are no padding."""
    mask = batch.get("attention_mask")
    return (torch.ones_like(batch["input_ids"]) if mask is None else mask).bool()


def pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen and the rejected rows, which alternate."""
    return values[0::2], values[1::2]


def one_for_each_row(batch: Batch, key: str) -> Tensor:
    """The finite numbers under `key`, on the host."""
    rows = len(batch["labels"])
    try:
        values = torch.as_tensor(batch[key]).detach().to("cpu", torch.float32)
    except (KeyError, TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.shape != (rows,):
        raise DataError(f"the batch needs {key!r}: one value for each of its {rows} rows")
    for row in (~values.isfinite()).nonzero()[:1]:
        raise DataError(f"{key!r} is {float(values[row])} in row {int(row)} of the batch")
    return values


def require_positive(objective: Objective, *names: str, allows_zero: bool = False) -> None:
    for name in names:
        value = getattr(objective, name)
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_number or not (value or allows_zero):
            bound = "from" if allows_zero else "above"
            raise PlanError(f"{name}={value!r} is invalid: it must be a finite number {bound} 0")
