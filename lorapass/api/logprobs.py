"""`logprobs`: the log-probability of each label, under any layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.api.criteria import ScoreLoss, is_in_loss
from lorapass.api.step import checked_batch, run_step, trained_parameters
from lorapass.distributed.replicas import drop_gradients
from lorapass.errors import PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of
from lorapass.execution.plain_model import labelling_of
from lorapass.execution.scoring import Scoring
from lorapass.microbatching.batch_devices import on_device
from lorapass.microbatching.label_checks import explaining_bad_labels
from lorapass.microbatching.microbatches import Batch
from lorapass.microbatching.model_arguments import model_arguments
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.random.generators import (
    keeping_random_states,
    random_states,
    set_random_states,
)

_WEIGHTS = "lorapass_weights"


def logprobs(model: nn.Module, batch: Batch, *, temperature: float = 1.0) -> Tensor:
    """At each place of `labels`, the log-probability of that label, in fp32. 0 where it is -100.

    It has a gradient, and forms no logits. A causal model's first label has no probability, and
    gets 0 too.

    Args:
        model: From `transform`, `load` or `reference`.
        batch: As for `step`. Keys that the model does not take are left aside.
        temperature: What the logits are divided by.

    Example:
        per_row = lorapass.logprobs(model, {"input_ids": ids, "labels": ids}).sum(1)
    """
    compiled = compiled_of(model)
    plan, trained = compiled.decisions.plan, trained_parameters(model)
    scoring = Scoring.of(compiled.model, labelling_of(compiled), temperature=temperature)
    inputs = model_arguments(compiled.model, compiled.decisions, checked_batch(compiled, batch))
    shape = scoring.labels_in(inputs).shape
    if is_in_loss.get() and plan.pp > 1:
        raise PlanError(
            f"with pp={plan.pp}, only the last stage is within a loss: call logprobs before the "
            "step, and put its result into the batch"
        )
    is_tracked = bool(trained) or any(getattr(v, "requires_grad", False) for v in inputs.values())
    with torch.set_grad_enabled(is_tracked := is_tracked and torch.is_grad_enabled()):
        is_one_call = is_in_loss.get() or not plan.divides_batches
        if is_one_call or (is_tracked and plan.pp == 1):
            with explaining_bad_labels():
                losses, _ = compiled.score(model, scoring, on_device(inputs, compiled.device))
            return scoring.by_label(losses, inputs)[..., 0].contiguous()

        def weighted_step(weights: Tensor) -> Tensor:
            return _weighted_step(model, compiled, inputs, weights, temperature)

        return _InSteps.apply(weighted_step, shape, *trained)


def _weighted_step(
    model: nn.Module, compiled: CompiledModel, inputs: Batch, weights: Tensor, temperature: float
) -> Tensor:
    """The log-probabilities, from a step whose loss is their sum under the `weights`."""

    def loss(logprobs: Tensor, part: Batch) -> Tensor:
        return len(weights) * (logprobs * part[_WEIGHTS]).sum(1)

    criterion = ScoreLoss(compiled, loss, temperature=temperature)
    run_step(model, {**inputs, _WEIGHTS: weights}, criterion)
    return criterion.scores[..., 0].contiguous()


class _InSteps(torch.autograd.Function):
    """Log-probabilities of a divided batch. A pipeline keeps nothing, so backward runs anew."""

    @staticmethod
    def forward(
        ctx: Any, weighted_step: Callable[[Tensor], Tensor], shape: torch.Size, *trained: Tensor
    ) -> Tensor:
        ctx.weighted_step, ctx.random_states = weighted_step, random_states()
        ctx.save_for_backward(*trained)
        return weighted_step(torch.zeros(shape, device="cpu"))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        trained = ctx.saved_tensors
        earlier = [parameter.grad for parameter in trained]
        drop_gradients(trained)
        try:
            with keeping_random_states(), torch.enable_grad():
                set_random_states(ctx.random_states)  # For the same dropout masks.
                ctx.weighted_step(grad.detach())
            return None, None, *(parameter.grad for parameter in trained)
        finally:
            for parameter, each in zip(trained, earlier, strict=True):
                parameter.grad = each
