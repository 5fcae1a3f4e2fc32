"""Optimizer steps and evaluation on a transformed model."""

import hashlib
import math
import time
from collections.abc import Iterator

import torch

import lorapass
from lorapass.data.examples import Examples
from lorapass.errors import RunError
from lorapass.execution.compiled_model import compiled_of, is_transformed
from lorapass.runtime.random.generators import seed_generators
from lorapass.runtime.tokens.tally import counting_tokens
from lorapass.training.interruption import Interruption
from lorapass.training.run_folder import Metrics
from lorapass.training.settings import TrainingSettings
from lorapass.training.tasks.task import Task


class DivergedError(RunError):
    """A loss, a gradient or a weight is NaN or infinite. All ranks find that in the same step."""


class TrainingLoop:
    """The optimizer steps of a run, with its evaluations.

    Step n depends only on n, the seed, the adapter and the optimizer, so it can start at any.
    """

    def __init__(
        self,
        task: Task,
        settings: TrainingSettings,
        seed: int,
        examples: Examples,
        held_out: Examples | None,
        interruption: Interruption,
    ) -> None:
        self.task, self.model = task, (model := task.model)
        self.loss_scale = compiled_of(model).loss_scale if is_transformed(model) else None
        self.steps = settings.total_steps(examples.count)
        assert settings.lr is not None
        groups = lorapass.parameter_groups(model, settings.lr, settings.loraplus_ratio)
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self._settings, self._seed, self.interruption = settings, seed, interruption
        self._examples, self._held_out = examples, held_out

    def run(self, first_step: int = 1) -> Iterator[Metrics]:
        """Take the remaining steps, and yield the metrics of each one that changed the adapter."""
        for step in range(first_step, self.steps + 1):
            if self.interruption.is_requested():
                return
            if metrics := self._take_step(step):
                yield metrics | self.evaluation_after(step)

    def has_finite_weights(self) -> bool:
        """On this rank. An update may overflow although its loss and its gradients were finite."""
        trained = (each for each in self.model.parameters() if each.requires_grad)
        return all(each.isfinite().all() for each in trained)

    def is_evaluation_due(self, step: int) -> bool:
        return step == self.steps or step % (self._settings.eval_every or self.steps) == 0

    def evaluation_after(self, step: int) -> Metrics:
        """The evaluation's metrics after a step; none if it is not due, or is interrupted."""
        if self._held_out is None or not self.is_evaluation_due(step):
            return {}
        with self.interruption.abandonable():
            metrics = self.task.evaluate(self._held_out, step, self.interruption.is_requested)
        if self.interruption.is_requested():
            return {}
        _require_finite("evaluation loss", metrics["loss"], step)
        return {f"eval_{name}": value for name, value in _finite(metrics).items()}

    def _take_step(self, step: int) -> Metrics | None:
        began = time.perf_counter()
        _seed_the_models_dropout(self._seed, step)
        result = None
        with self.interruption.abandonable(), counting_tokens() as tally:
            result = self.task.step(self._examples, step)
        if result is None:
            self.interruption.is_requested()
            return None
        norm = lorapass.clip_grad_norm_(self.model, self._settings.max_grad_norm or math.inf)
        # A step waits for its GPU once: here, unless loss scaling has had to.
        if self.loss_scale is None:
            loss, grad_norm = torch.stack([result.loss.float().reshape(()), norm.float()]).tolist()
        else:
            loss, grad_norm = self.loss_scale.latest
        _require_finite("loss", loss, step)
        _require_finite("gradient norm", grad_norm, step)
        rate = self._settings.learning_rate(step, self.steps)
        others, matrices_b = self.optimizer.param_groups
        others["lr"], matrices_b["lr"] = rate, rate * self._settings.loraplus_ratio
        self.optimizer.step()
        self.optimizer.zero_grad()
        speed = int(result.batch["attention_mask"].sum()) / (time.perf_counter() - began)
        common = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": rate,
            "tokens_per_s": round(speed, 1),
            "shared_tokens": round(tally.shared, 4),
            **({} if self.loss_scale is None else {"loss_scale": self.loss_scale.value}),
        }
        return common | {k: v for k, v in _finite(result.metrics).items() if k not in common}


def _finite(metrics: Metrics) -> Metrics:
    """The metrics that JSON can hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _seed_the_models_dropout(seed: int, step: int) -> None:
    digest = hashlib.sha256(f"{seed} {step}".encode()).digest()
    seed_generators(int.from_bytes(digest[:8]))


def _require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        advice = "Try a lower --lr" if step > 1 else "Check the model's weights, and --lr"
        shown = "NaN" if math.isnan(value) else value
        raise DivergedError(f"the {name} is {shown} at step {step}. {advice}")
