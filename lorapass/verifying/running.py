"""Run a plan and the reference on one batch."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.adapters.state import adapter_state
from lorapass.api.step import step
from lorapass.api.transform import join_with_passes
from lorapass.capture.example_inputs import Example, call_on, copy_on, named_example, split_example
from lorapass.capture.graph_modules.normalize import normalized
from lorapass.compiler.numbers_check import NumbersCheck
from lorapass.config.plan import Plan, checked_plan
from lorapass.distributed.agreement import failing_together, from_everyone
from lorapass.distributed.devices import choose_device
from lorapass.errors import DataError, ModelError, PassError, PlanError
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.plain_model import check_model
from lorapass.notices import notice, own_notices
from lorapass.passes.manager import PassSelector
from lorapass.utils.revisions import at_revision
from lorapass.utils.text import one_line
from lorapass.verifying.comparison import Comparison, Verification, compare, require_gradients
from lorapass.verifying.each_pass import first_fault, without_stages
from lorapass.verifying.front_end import front_end_fault
from lorapass.verifying.objective import objective_of, returns_a_loss
from lorapass.verifying.reference import Reference, StepResult
from lorapass.verifying.samples import (
    nudged,
    ragged_batch,
    random_batch,
    randomize_adapter,
    silence_randomness,
)
from lorapass.verifying.subjects import Subject, subject_of


@own_notices()
def verify(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    revision: str | None = None,
    shrink: bool | None = None,
    batch: Example | None = None,
    example: Example | None = None,
    device: str | torch.device | None = None,
    passes: PassSelector | None = None,
    each_pass: bool = False,
) -> Verification:
    """Run one step of `plan`, and compare it with plain autograd. The model stays untouched.

    Every rank of the plan must call it. For a model that returns no loss, the gradients are those
    of its outputs' squared distance from fixed random targets.

    Args:
        model_or_name: A module, also from torch.fx or torch.export, or a name or folder.
        plan: What to verify. By default `Plan()`.
        revision: A branch, tag or commit of a model on the Hub.
        shrink: Whether to run a small random model of the same architecture. By default only if
            there are no weights, or they do not fit in memory.
        batch: A dict of keyword arguments, or a tuple of arguments. One is made up where
            lorapass can guess the inputs: of a model of transformers, only `input_ids`.
        example: As for `transform`. It serves as the batch if none is given.
        device: Where the plan runs, by default the model's. The reference runs on the CPU.
        passes: A function from the standard list of passes to the list to run.
        each_pass: Whether to also run the graph after each pass. The result's `fault` then names
            the first pass that changes a result or a gradient by more than rounding does.

    Example:
        result = lorapass.verify(model, lorapass.Plan(rank=8), batch=(x,))
        assert result, result
    """
    model_or_name, plan = at_revision(model_or_name, revision), checked_plan(plan)
    batch = _named_batch(model_or_name, example if batch is None else batch)
    chosen = None if device is None else choose_device(device, plan.world_size)
    join_with_passes(plan, passes)
    subject = subject_of(model_or_name, plan, shrink, batch, chosen)
    if subject.is_shrunken and plan.cuts:
        notice("cuts name the real model's layers, so the shrunken copy ignores them")
        plan = dataclasses.replace(plan, cuts=())
    if batch is None and not hasattr(subject.outline, "main_input_name"):
        batch = random_batch(subject.outline, plan)
    elif batch is None:
        batch = ragged_batch(subject.outline, plan, subject.tokenizer())
    comparisons, fault, check = [], None, NumbersCheck() if each_pass else None
    try:
        # Rounding to a lower precision would hide a fault of a few percent.
        for precision in dict.fromkeys(("fp32", plan.precision)):
            int8 = plan.int8_backward if precision == plan.precision else "off"
            variant = dataclasses.replace(plan, precision=precision, int8_backward=int8)
            own_check = check if plan.pp == 1 else None
            comparisons.append(run_and_compare(subject, variant, batch, passes, own_check)[0])
            if check is not own_check:
                run_and_compare(subject, without_stages(variant), batch, passes, check)
        fault = front_end_fault(subject.outline, batch)
    except PassError as error:
        if passes is not None:  # The error names the user's pass, and keeps its traceback.
            raise
        fault = str(error)
    except PlanError as error:
        if not subject.is_shrunken:
            raise
        raise PlanError(f"on the shrunken copy: {error}") from None
    description = subject.description
    if check is not None:
        fault = fault or first_fault(check, plan)
        description += f", compared after each of {len(check.passes)} passes"
    return Verification(description, subject.is_shrunken, tuple(comparisons), fault)


def _named_batch(model_or_name: Any, batch: Example | None) -> Mapping[str, Any] | None:
    if batch is None or isinstance(batch, Mapping):
        return batch
    if isinstance(model_or_name, str | os.PathLike):
        raise DataError(f"a batch is a dict of keyword arguments, not a {type(batch).__name__}")
    check_model(model_or_name)
    with normalized(model_or_name, keep=False):
        return named_example(model_or_name, batch)


def run_and_compare(
    subject: Subject,
    plan: Plan,
    batch: Mapping[str, Any],
    passes: PassSelector | None = None,
    check: NumbersCheck | None = None,
) -> tuple[Comparison, nn.Module]:
    """One step's comparison, and the model. A collective call: rank 0 runs the reference."""
    model = subject.transformed(plan, passes).train()
    if compiled_of(model).decisions.drops_for_experts:
        notice("the reference cannot draw the experts' masks, so this compares without dropout")
        del model
        return run_and_compare(
            subject, dataclasses.replace(plan, dropout=0.0), batch, passes, check
        )
    silence_randomness(model)
    randomize_adapter(model, plan)
    compiled, adapter = compiled_of(model), copy_on("cpu", adapter_state(model))
    compiled.traces.rewriter.check = check
    has_loss = returns_a_loss(subject.outline, copy_on("cpu", batch))
    if has_loss and not split_example(batch)[0]:
        with torch.enable_grad():
            loss = float(step(model, copy_on(compiled.device, batch)))
    else:
        loss = _call_and_differentiate(model, plan, copy_on(compiled.device, batch), has_loss)
    actual = StepResult(loss, copy_on("cpu", adapter_state(model, grads=True)))
    is_distributed, comparison = plan.world_size > 1, None
    steps = from_everyone(actual) if is_distributed else [actual]
    with failing_together(is_distributed), torch.enable_grad():
        if not any(compiled.decisions.coordinate):
            plain = subject.plain().cpu()
            silence_randomness(plain)
            reference = Reference(plain, compiled.decisions, subject.is_decoded, has_loss)
            comparison = _against(reference, plan.precision, steps, adapter, batch)
    comparison = from_everyone(comparison)[0] if is_distributed else comparison
    assert comparison is not None
    return comparison, model


@torch.enable_grad()
def _call_and_differentiate(
    model: nn.Module, plan: Plan, batch: Mapping[str, Any], has_loss: bool
) -> float:
    """What a user does with a model that returns no loss: call it, and run `backward`."""
    if plan.pp > 1:
        raise PlanError(
            f"pp={plan.pp} needs a model that takes keyword arguments and returns its loss: "
            "wrap it in one that does"
        )
    loss = objective_of(call_on(model, batch), batch, has_loss)
    if loss.requires_grad:
        loss.backward()
    return float(loss.detach())


def _against(
    reference: Reference,
    precision: str,
    steps: list[StepResult],
    adapter: Mapping[str, Tensor],
    batch: Mapping[str, Any],
) -> Comparison:
    """Run the reference, and compare the ranks' `steps` with it."""
    expected = reference.step(adapter, batch)
    require_gradients(expected)
    if unreached := [key for key, grad in expected.grads.items() if not grad.any()]:
        notice(
            f"the batch gives {len(unreached)} of {len(expected.grads)} tensors no gradient, such "
            f"as {unreached[0]}, so their ops are not verified: pass a batch= that reaches them"
        )
    if precision != "fp32":
        rounded = _in_bf16(reference, adapter, batch) or expected
        comparison = compare(precision, steps, expected, rounded)
        if comparison.gradient_tolerance >= 1:
            notice(
                "plain autograd in bf16 is so far off on this model that a gradient of zeros would "
                f"match at precision={precision}: rely on the comparison in fp32"
            )
        return comparison
    comparison = compare(precision, steps, expected)
    if not comparison.matches:
        again = compare(precision, [reference.step(nudged(adapter), batch)], expected)
        if not again.matches:
            raise ModelError(
                f"plain autograd differs from itself by {again.gradient_error:.1e}: the model "
                "draws random numbers that verify cannot switch off, or magnifies rounding errors"
            )
    return comparison


def _in_bf16(
    reference: Reference, adapter: Mapping[str, Tensor], batch: Mapping[str, Any]
) -> StepResult | None:
    """The reference's step in bf16, or under autocast if a part of the model needs fp32."""
    with contextlib.suppress(RuntimeError):
        return reference.step(adapter, batch, torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            return reference.step(adapter, batch)
    except RuntimeError as error:
        notice(f"the model does not run in bf16, so the least tolerances apply: {one_line(error)}")
        return None
