"""One training step, evaluation, and clipping, under any layout."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.analysis.memory_advice import explaining_out_of_memory
from lorapass.conventions import IGNORED_LABEL
from lorapass.distributed.replicas import drop_gradients, own_gradients, sum_gradients
from lorapass.errors import DataError, PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of
from lorapass.execution.loss_scale import LossScale
from lorapass.execution.plain_model import plain_copy
from lorapass.microbatching.hook_effects import refusing_changed_calls
from lorapass.microbatching.microbatches import Batch, Microbatch, microbatches_of
from lorapass.runtime.memory.host_copies import is_index_like, mirrored, on_host, to_device
from lorapass.runtime.pipeline_schedules import run_schedule
from lorapass.runtime.torch_internals import multiply_each_
from lorapass.utils.loss_output import loss_in


def step(model: nn.Module, batch: Batch) -> Tensor:
    """Run forward and backward on the model's keyword arguments, and return the loss.

    Gradients accumulate in `.grad`. Under `no_grad` it runs forward alone.

    Args:
        model: From `transform` or `load`.
        batch: The model's keyword arguments, on the host or on its device. Every rank passes the
            whole batch.

    Example:
        loss = lorapass.step(model, {"input_ids": ids, "labels": ids})
        optimizer.step()
    """
    compiled = compiled_of(model)
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a dict of keyword arguments, not a {type(batch).__name__}")
    batch, device = _with_indices_on_host(batch), compiled.device
    with (
        explaining_out_of_memory(model, compiled.decisions.plan, device, batch),
        compiled.one_step(batch),
    ):
        _require_labels(batch)
        with compiled.int8.for_step(device, batch, lambda few: _attempt(model, compiled, few, 1)):
            return _complete(model, compiled, batch)


def evaluate(model: nn.Module, batch: Batch) -> Tensor:
    """The loss that `step` would return, in eval mode and without gradients.

    Args:
        model: From `transform` or `load`. It goes back to the mode that it was in.
        batch: As for `step`.

    Example:
        perplexity = lorapass.evaluate(model, {"input_ids": ids, "labels": ids}).exp()
    """
    with compiled_of(model).in_eval_mode(), torch.no_grad():
        return step(model, batch)


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their norm is at most `max_norm`. Return the norm before.

    Args:
        model: From `transform` or `load`. Under a pipeline, the norm is that of all stages.
        max_norm: At least 0. Infinity only measures.

    Example:
        norm = lorapass.clip_grad_norm_(model, 1.0)
    """
    compiled, trained = compiled_of(model), _trained(model)
    if not max_norm >= 0:
        raise PlanError(f"max_norm={max_norm!r} is invalid: it must be at least 0")
    norm = _gradient_norm(compiled, trained)
    if max_norm < math.inf:
        nn.utils.clip_grads_with_norm_(trained, max_norm, norm, foreach=True)
    return norm


def _complete(model: nn.Module, compiled: CompiledModel, batch: Batch) -> Tensor:
    """Run a step, leaving gradients that are summed over replicas and free of the loss's scale."""
    scale = compiled.loss_scale
    if not torch.is_grad_enabled() or (scale is None and compiled.mesh.dp is None):
        return _attempt(model, compiled, batch, 1)
    with own_gradients(trained := _trained(model)):
        while True:
            loss = _attempt(model, compiled, batch, 1 if scale is None else scale.value)
            if compiled.mesh.dp is not None:
                sum_gradients(trained, compiled.mesh.dp)
            if scale is None or _unscale(compiled, trained, loss, scale):
                return loss
            drop_gradients(trained)


def _unscale(
    compiled: CompiledModel, trained: Sequence[nn.Parameter], loss: Tensor, scale: LossScale
) -> bool:
    """Divide the gradients by the loss's scale. False on every rank if one overflowed on any."""
    if grads := _gradients(trained):
        multiply_each_(grads, 1 / scale.value)
    both = torch.stack([loss.float().reshape(()), _gradient_norm(compiled, trained).float()])
    if compiled.mesh.tp is not None:  # Each of these ranks computes some gradients for itself.
        both = both + 0 * compiled.mesh.tp.all_reduce(both)
    return scale.accepts(*both.tolist())


def _attempt(model: nn.Module, compiled: CompiledModel, batch: Batch, scale: float) -> Tensor:
    """The whole batch's loss. This replica's gradients are those of `scale` times its share."""
    plan, mesh, device = compiled.decisions.plan, compiled.mesh, compiled.device
    if not plan.divides_batches:
        with compiled.dropout.masks():
            return _run(model, _on_device(batch, device), 1, scale)
    division = compiled.divisions.of(
        compiled.model,
        batch,
        lambda: plain_copy(compiled.model),
        lambda few: compiled.run_untraced(_on_device(few, device)),
    )
    microbatches = [
        dataclasses.replace(each, batch=_on_device(each.batch, device))
        for each in microbatches_of(batch, plan, mesh.coordinate.dp, division)
    ]
    run = _run_stages if plan.pp > 1 else _run_in_turn
    with refusing_changed_calls(compiled.model) if division else contextlib.nullcontext():
        losses = run(model, compiled, microbatches, scale) if microbatches else []
    loss = sum(losses, torch.zeros((), device=device))
    for group in filter(None, (mesh.pp, mesh.dp)):
        loss = group.all_reduce(loss)
    return loss


def _run(model: nn.Module, batch: Batch, weight: float, scale: float) -> Tensor:
    loss = loss_in(model(**batch), batch)
    loss = loss if weight == 1 else loss.float() * weight
    if torch.is_grad_enabled():
        (loss if scale == 1 else loss.float() * scale).backward()
    return loss.detach()


def _run_in_turn(
    model: nn.Module, compiled: CompiledModel, microbatches: Sequence[Microbatch], scale: float
) -> list[Tensor]:
    losses = []
    for microbatch in microbatches:
        with compiled.dropout.masks(microbatch.rows):
            losses.append(_run(model, microbatch.batch, microbatch.weight, scale).reshape(()))
    return losses


def _run_stages(
    model: nn.Module, compiled: CompiledModel, microbatches: Sequence[Microbatch], scale: float
) -> list[Tensor]:
    recorded = [compiled.record(each.batch) for each in microbatches]
    if recorded[0][0].graph is not recorded[-1][0].graph:  # The first call has filled a cache.
        recorded[0] = compiled.record(microbatches[0].batch)
    calls, outputs = zip(*recorded, strict=True)
    work = calls[-1].graph.work(
        calls,
        loss_in(outputs[-1], microbatches[-1].batch),
        lambda number, stage: compiled.dropout.masks(microbatches[number].rows, stage),
    )
    assert compiled.mesh.pp is not None
    weights = [microbatch.weight * scale for microbatch in microbatches]
    schedule, group = compiled.decisions.plan.schedule, compiled.mesh.pp.process_group
    return [loss / scale for loss in run_schedule(schedule, work, weights, group, compiled.device)]


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _gradients(trained: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in trained if parameter.grad is not None]


def _gradient_norm(compiled: CompiledModel, trained: Sequence[nn.Parameter]) -> Tensor:
    norm = torch.zeros((), device=compiled.device)
    if grads := _gradients(trained):
        norm = nn.utils.get_total_norm(grads, foreach=True)
    stages = compiled.mesh.pp
    return norm if stages is None else stages.all_reduce(norm.square()).sqrt()


def _with_indices_on_host(batch: Batch) -> Batch:
    """The batch with its ids, masks and labels on the host. This is a step's one wait for a GPU."""
    keys = [key for key, value in batch.items() if is_index_like(value)]
    return {**batch, **dict(zip(keys, on_host(*(batch[key] for key in keys)), strict=True))}


def _on_device(batch: Batch, device: torch.device) -> Batch:
    def move(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_cpu:
            return value
        return mirrored(value, device) if is_index_like(value) else to_device(value, device)

    return {key: move(value) for key, value in batch.items()}


def _require_labels(batch: Batch) -> None:
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and not (labels != IGNORED_LABEL).any():
        raise DataError("the batch has no labelled token, so its mean loss is undefined")
