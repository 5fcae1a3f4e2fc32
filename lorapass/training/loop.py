"""Optimizer steps and evaluation on a transformed model."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator

import torch
from torch import nn

import lorapass
from lorapass.data.batches import Batch, evaluation_batches, label_count, training_batches
from lorapass.data.examples import Examples
from lorapass.errors import RunError
from lorapass.training.interruption import Interruption
from lorapass.training.settings import TrainingSettings

Metrics = dict[str, float]


def make_optimizer(model: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, settings.lr, weight_decay=settings.weight_decay, fused=True)


def train_steps(
    model: nn.Module,
    settings: TrainingSettings,
    seed: int,
    examples: Examples,
    held_out: Examples | None,
    interruption: Interruption,
) -> Iterator[Metrics]:
    """Take the run's steps, and yield the metrics of each one that changed the adapter."""
    steps = settings.total_steps(len(examples))
    optimizer = make_optimizer(model, settings)
    batches = training_batches(examples, settings.batch_size, seed)
    for step in range(1, steps + 1):
        if interruption.requested:
            return
        began = time.perf_counter()
        batch = next(batches)
        with interruption.abandonable():
            loss = float(lorapass.step(model, batch))
        if interruption.requested:
            return
        _require_finite("loss", loss, step)
        grad_norm = float(lorapass.clip_grad_norm_(model, settings.max_grad_norm or math.inf))
        _require_finite("gradient norm", grad_norm, step)
        rate = settings.learning_rate(step, steps)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        speed = int(batch["attention_mask"].sum()) / (time.perf_counter() - began)
        metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": rate,
            "tokens_per_s": round(speed, 1),
        }
        if held_out is not None and (step == steps or step % (settings.eval_every or steps) == 0):
            metrics |= _evaluation_metrics(model, held_out, settings.batch_size, interruption, step)
        yield metrics


def mean_loss(model: nn.Module, batches: Iterable[Batch]) -> float:
    """The mean over all labelled tokens, however they fall among the batches."""
    was_training = model.training
    total, labels = 0.0, 0
    model.eval()
    try:
        with torch.no_grad():
            for batch in batches:
                count = label_count(batch)
                total += float(model(**batch).loss) * count
                labels += count
    finally:
        model.train(was_training)
    return total / labels if labels else math.nan


def _evaluation_metrics(
    model: nn.Module, held_out: Examples, batch_size: int, interruption: Interruption, step: int
) -> Metrics:
    batches = evaluation_batches(held_out, batch_size)
    with interruption.abandonable():
        loss = mean_loss(model, itertools.takewhile(lambda _: not interruption.requested, batches))
    if interruption.requested:
        return {}
    _require_finite("evaluation loss", loss, step)
    return {"eval_loss": loss}


def _require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        advice = "Try a lower --lr." if step > 1 else "Check the model's weights, and --lr."
        shown = "NaN" if math.isnan(value) else value
        raise RunError(f"the {name} is {shown} at step {step}, so no adapter was saved. {advice}")
