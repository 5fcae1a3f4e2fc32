"""One training step, evaluation, and clipping, under any layout."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lorapass.analysis.memory_advice import explaining_out_of_memory
from lorapass.api.criteria import LossFunction, ModelLoss, ScoreLoss
from lorapass.distributed.mesh import started_ranks
from lorapass.distributed.replicas import (
    average_as_ddp,
    drop_gradients,
    own_gradients,
    sum_gradients,
)
from lorapass.errors import DataError, ModelError, PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of, is_ddp
from lorapass.execution.loss_scale import LossScale
from lorapass.execution.memory_retry import is_repeatable, retries_on, retrying
from lorapass.execution.plain_model import labelling_of, plain_copy
from lorapass.microbatching.batch_devices import on_device, with_indices_on_host
from lorapass.microbatching.hook_effects import refusing_changed_calls
from lorapass.microbatching.label_checks import (
    check_label_shape,
    check_token_types,
    explaining_bad_labels,
)
from lorapass.microbatching.microbatches import Batch, Microbatch
from lorapass.runtime.pipeline_schedules import StageWork, run_schedule
from lorapass.runtime.torch_internals import multiply_each_
from lorapass.utils.wrapped_models import is_pretrained


def step(
    model: nn.Module, batch: Batch, *, loss: LossFunction | None = None, group: int = 1
) -> Tensor:
    """Run forward and backward on the model's keyword arguments, and return the loss.

    Gradients accumulate in `.grad`. Under `no_grad` it runs forward alone.

    Args:
        model: From `transform` or `load`.
        batch: The model's keyword arguments, on the host or on its device. Every rank passes the
            whole batch, unless the model is within DistributedDataParallel.
        loss: In the place of the model's own, a function of some rows' `logprobs` and of those rows
            of the batch, which may have more keys than the model takes. It returns one value for
            each group, and the loss is their mean over the whole batch.
        group: How many consecutive rows belong together. A group is never divided.

    Example:
        loss = lorapass.step(model, {"input_ids": ids, "labels": ids})
        optimizer.step()
    """
    compiled = compiled_of(model)
    if loss is None and group != 1:
        raise PlanError(f"group={group!r} is for a loss of your own: pass loss= too")
    criterion = ModelLoss(compiled) if loss is None else ScoreLoss(compiled, loss, group)
    return run_step(model, batch, criterion)


def evaluate(
    model: nn.Module, batch: Batch, *, loss: LossFunction | None = None, group: int = 1
) -> Tensor:
    """The loss that `step` would return, in eval mode and without gradients.

    Args:
        model: From `transform` or `load`. It goes back to the mode that it was in.
        batch, loss, group: As for `step`.

    Example:
        perplexity = lorapass.evaluate(model, {"input_ids": ids, "labels": ids}).exp()
    """
    with compiled_of(model).in_eval_mode(), torch.no_grad():
        return step(model, batch, loss=loss, group=group)


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their norm is at most `max_norm`. Return the norm before.

    Args:
        model: From `transform` or `load`. Under a pipeline, the norm is that of all stages.
        max_norm: At least 0. Infinity only measures.

    Example:
        norm = lorapass.clip_grad_norm_(model, 1.0)
    """
    compiled, trained = compiled_of(model), trained_parameters(model)
    if not isinstance(max_norm, numbers.Real | Tensor) or not max_norm >= 0:
        raise PlanError(f"max_norm={max_norm!r} is invalid: it must be at least 0")
    _require_adapter(compiled)
    norm = _gradient_norm(compiled, trained)
    if max_norm < math.inf:
        nn.utils.clip_grads_with_norm_(trained, max_norm, norm, foreach=True)
    return norm


def run_step(model: nn.Module, batch: Batch, criterion: ModelLoss) -> Tensor:
    """`step`, for any kind of loss."""
    compiled = compiled_of(model)
    batch = checked_batch(compiled, batch)
    if torch.is_grad_enabled():
        _require_something_to_train(compiled, batch)
    if is_ddp(model):
        return _step_of_replica(model, batch, criterion)
    if torch.is_grad_enabled() and compiled.decisions.plan.world_size == 1 < started_ranks():
        raise PlanError(
            f"the plan needs a world size of 1, but it is {started_ranks()}, and each rank would "
            f"train by itself: set dp={started_ranks()}, or pass the model within "
            "DistributedDataParallel"
        )
    return _step(model, batch, criterion)


def _require_something_to_train(compiled: CompiledModel, batch: Batch) -> None:
    _require_adapter(compiled)
    tensors = itertools.chain(compiled.model.parameters(), batch.values())
    if compiled.policy() and not any(getattr(each, "requires_grad", False) for each in tensors):
        raise ModelError("a reference is frozen, and takes no step: use evaluate for its loss")


def _require_adapter(compiled: CompiledModel) -> None:
    if compiled.set_aside:
        raise ModelError(
            "the adapter gets no gradients within disable_adapter(): leave that first, or use "
            "evaluate for the base's loss"
        )


def _step_of_replica(
    wrapper: nn.parallel.DistributedDataParallel, batch: Batch, criterion: ModelLoss
) -> Tensor:
    """A step on this rank's own batch. It runs past DDP, which expects a single backward."""
    loss = _step(wrapper.module, batch, criterion)
    if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
        average_as_ddp(trained_parameters(wrapper), wrapper.process_group)
    return loss


def _step(model: nn.Module, batch: Batch, criterion: ModelLoss) -> Tensor:
    compiled = compiled_of(model)
    device = compiled.device
    with (
        explaining_out_of_memory(model, compiled.decisions.plan, device, batch),
        explaining_bad_labels(),
        compiled.one_step(batch),
    ):
        inputs = criterion.inputs_of(batch)
        trial = functools.partial(_attempt, model, compiled, criterion.for_trial())
        with compiled.int8.for_step(device, inputs, trial):
            return _complete(model, compiled, criterion, inputs)


def checked_batch(compiled: CompiledModel, batch: Batch) -> Batch:
    """The batch, with its ids, masks and labels on the host."""
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a dict of keyword arguments, not a {type(batch).__name__}")
    if is_pretrained(compiled.model):
        check_token_types(batch)
        check_label_shape(batch, lambda: labelling_of(compiled))
    return with_indices_on_host(batch)


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _complete(
    model: nn.Module, compiled: CompiledModel, criterion: ModelLoss, inputs: Batch
) -> Tensor:
    """Run a step, leaving gradients that are summed over replicas and free of the loss's scale."""
    scale = compiled.loss_scale
    is_plain = scale is None and compiled.mesh.dp is None and criterion.scoring is None
    if is_plain or not torch.is_grad_enabled():
        return _attempt(model, compiled, criterion, inputs)
    with own_gradients(trained := trained_parameters(model)):
        while True:
            loss = _attempt(model, compiled, criterion, inputs, 1 if scale is None else scale.value)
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


def _attempt(
    model: nn.Module, compiled: CompiledModel, criterion: ModelLoss, inputs: Batch, scale: float = 1
) -> Tensor:
    """The whole batch's loss. This replica's gradients are those of `scale` times its share."""
    plan, mesh, device = compiled.decisions.plan, compiled.mesh, compiled.device
    division = compiled.divisions.of(
        compiled.model,
        inputs,
        lambda: plain_copy(compiled.model),
        lambda few: compiled.run_untraced(on_device(few, device)),
    )
    microbatches = [
        dataclasses.replace(each, batch=on_device(each.batch, device))
        for each in criterion.divide(inputs, division)
    ]

    def own_loss() -> Tensor:
        if not plan.divides_batches:
            with compiled.dropout.masks():
                return _run(model, criterion, microbatches[0], scale)
        run = _run_stages if plan.pp > 1 else _run_in_turn
        with refusing_changed_calls(compiled.model) if division else contextlib.nullcontext():
            losses = run(model, compiled, criterion, microbatches, scale) if microbatches else []
        return sum(losses, torch.zeros((), device=device))

    trained = trained_parameters(model) if retries_on(device, plan) else []
    if trained and is_repeatable(trained, inputs):
        budget = compiled.traces.rewriter.budget
        loss = retrying(own_loss, trained, budget, device, lambda: not criterion.trains_others)
    else:
        loss = own_loss()
    criterion.finish()
    for group in filter(None, (mesh.pp, mesh.dp)):
        loss = group.all_reduce(loss)
    return loss


def _run(model: nn.Module, criterion: ModelLoss, microbatch: Microbatch, scale: float) -> Tensor:
    result = criterion.result_in(criterion.call(model, microbatch.batch), microbatch.batch)
    loss = criterion.loss_of(result, microbatch)
    loss = loss if microbatch.weight == 1 else loss.float() * microbatch.weight
    if torch.is_grad_enabled():
        (loss if scale == 1 else loss.float() * scale).backward()
    return loss.detach()


def _run_in_turn(
    model: nn.Module,
    compiled: CompiledModel,
    criterion: ModelLoss,
    microbatches: Sequence[Microbatch],
    scale: float,
) -> list[Tensor]:
    losses = []
    for microbatch in microbatches:
        with compiled.dropout.masks(microbatch.rows):
            losses.append(_run(model, criterion, microbatch, scale).reshape(()))
    return losses


def _run_stages(
    model: nn.Module,
    compiled: CompiledModel,
    criterion: ModelLoss,
    microbatches: Sequence[Microbatch],
    scale: float,
) -> list[Tensor]:
    recorded = [compiled.record(each.batch, criterion.scoring) for each in microbatches]
    if recorded[0][0].graph is not recorded[-1][0].graph:  # The first call has filled a cache.
        recorded[0] = compiled.record(microbatches[0].batch, criterion.scoring)
    calls, outputs = zip(*recorded, strict=True)
    work = calls[-1].graph.work(
        calls,
        criterion.result_in(outputs[-1], microbatches[-1].batch),
        lambda number, stage: compiled.dropout.masks(microbatches[number].rows, stage),
    )
    is_last = work[-1].number == len(compiled.decisions.pipeline.costs) - 1
    if is_last and criterion.scoring is not None:
        work[-1] = _ending_in_loss(work[-1], criterion, microbatches)
    assert compiled.mesh.pp is not None
    weights = [microbatch.weight * scale for microbatch in microbatches]
    schedule, group = compiled.decisions.plan.schedule, compiled.mesh.pp.process_group
    return [loss / scale for loss in run_schedule(schedule, work, weights, group, compiled.device)]


def _ending_in_loss(
    last: StageWork, criterion: ModelLoss, microbatches: Sequence[Microbatch]
) -> StageWork:
    """The last stage of a pipeline, followed by a loss that is no part of its graph."""

    def run(number: int, *received: Tensor) -> tuple[Tensor]:
        return (criterion.loss_of(last.run(number, *received)[0], microbatches[number]),)

    loss = last.sent[0].new_empty((), requires_grad=last.sent[0].requires_grad)
    return dataclasses.replace(last, run=run, sent=(loss,))


def _gradients(trained: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in trained if parameter.grad is not None]


def _gradient_norm(compiled: CompiledModel, trained: Sequence[nn.Parameter]) -> Tensor:
    norm = torch.zeros((), device=compiled.device)
    if grads := _gradients(trained):
        norm = nn.utils.get_total_norm(grads, foreach=True)
    stages = compiled.mesh.pp
    return norm if stages is None else stages.all_reduce(norm.square()).sqrt()
