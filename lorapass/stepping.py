"""One training step, evaluation, and clipping, under any layout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.compiler.forward import CompiledModel, compiled_of
from lorapass.distributed.microbatches import Batch, Microbatch, microbatches_of
from lorapass.distributed.replicas import summing_gradients
from lorapass.errors import DataError, PlanError
from lorapass.notices import notice
from lorapass.runtime.schedules import run_schedule

IGNORED_LABEL = -100


def step(model: nn.Module, batch: Batch) -> Tensor:
    """Run forward and backward on the model's keyword arguments, and return the loss.

    Gradients accumulate in `.grad`. Under `no_grad` it runs forward alone.
    """
    compiled = compiled_of(model)
    plan, mesh = compiled.decisions.plan, compiled.mesh
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a dict of keyword arguments, not a {type(batch).__name__}")
    with compiled.one_step(batch):
        _require_labels(batch)
        if not plan.divides_batches:
            with compiled.randomness():
                return _run(model, batch, 1)
        microbatches = microbatches_of(batch, plan, mesh.place.dp, compiled.decisions.labelling)
        with summing_gradients(model, mesh.dp):
            run = _run_stages if plan.pp > 1 else _run_in_turn
            losses = run(model, compiled, microbatches) if microbatches else []
    loss = sum(losses, torch.zeros((), device=compiled.device))
    for group in filter(None, (mesh.pp, mesh.dp)):
        loss = group.all_reduce(loss)
    return loss


def evaluate(model: nn.Module, batch: Batch) -> Tensor:
    """The loss that `step` would return, in eval mode and without gradients."""
    compiled_of(model)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            return step(model.eval(), batch)
    finally:
        for module, training in modes:
            module.training = training


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their norm is at most `max_norm`. Return the norm before."""
    stages = compiled_of(model).mesh.pp
    if not max_norm >= 0:
        raise PlanError(f"max_norm={max_norm!r} is invalid: it must be at least 0")
    trained = [p for p in model.parameters() if p.requires_grad and p.grad is not None]
    norm = nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None], foreach=True)
    if stages is not None:
        norm = stages.all_reduce(norm.square()).sqrt()
    if max_norm < math.inf:
        nn.utils.clip_grads_with_norm_(trained, max_norm, norm, foreach=True)
    return norm


def _run(model: nn.Module, batch: Batch, weight: float) -> Tensor:
    output = model(**batch)
    loss = loss_in(output, batch)
    _report_auxiliary_loss(model, output)
    loss = loss if weight == 1 else loss.float() * weight
    if torch.is_grad_enabled():
        loss.backward()
    return loss.detach()


def _run_in_turn(
    model: nn.Module, compiled: CompiledModel, microbatches: Sequence[Microbatch]
) -> list[Tensor]:
    losses = []
    for microbatch in microbatches:
        with compiled.randomness(microbatch.rows):
            losses.append(_run(model, microbatch.batch, microbatch.weight).reshape(()))
    return losses


def _run_stages(
    model: nn.Module, compiled: CompiledModel, microbatches: Sequence[Microbatch]
) -> list[Tensor]:
    recorded = [compiled.record(each.batch) for each in microbatches]
    if recorded[0][0].graph is not recorded[-1][0].graph:  # The first call has filled a cache.
        recorded[0] = compiled.record(microbatches[0].batch)
    calls, outputs = zip(*recorded, strict=True)
    _report_auxiliary_loss(model, outputs[-1])
    work = calls[-1].graph.work(
        calls,
        loss_in(outputs[-1], microbatches[-1].batch),
        lambda number, stage: compiled.randomness(microbatches[number].rows, stage),
    )
    assert compiled.mesh.pp is not None
    weights = [microbatch.weight for microbatch in microbatches]
    schedule, group = compiled.decisions.plan.schedule, compiled.mesh.pp.process_group
    return run_schedule(schedule, work, weights, group, compiled.device)


def _report_auxiliary_loss(model: nn.Module, output: Any) -> None:
    """It is no mean over tokens, so the parts of a batch do not add up to the whole's."""
    plan = compiled_of(model).decisions.plan
    if plan.dp * plan.microbatches > 1 and isinstance(getattr(output, "aux_loss", None), Tensor):
        notice(
            "the routers' auxiliary loss balances each micro-batch of each replica by itself, so "
            "it differs from that of the whole batch; dp=1 with microbatches=1 gives the whole's"
        )


def _require_labels(batch: Batch) -> None:
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and not (labels != IGNORED_LABEL).any():
        raise DataError("the batch has no labelled token, so its mean loss is undefined")


def loss_in(output: Any, batch: Batch) -> Tensor:
    if isinstance(output, Mapping):
        candidates = [output.get("loss")]
    elif isinstance(output, tuple | list):
        candidates = [getattr(output, "loss", None), *output]
    else:
        candidates = [getattr(output, "loss", output)]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.numel() == 1:
            return candidate
    raise DataError(f"the model returned no loss for a batch of {', '.join(batch)}: add labels")
