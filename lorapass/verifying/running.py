"""Run a plan and the reference on one batch."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lorapass.adapters import adapter_state
from lorapass.compiler.forward import compiled_of
from lorapass.distributed.agreement import failing_together, from_everyone
from lorapass.distributed.mesh import join
from lorapass.plan import Plan
from lorapass.stepping import step
from lorapass.transforming import checked_plan
from lorapass.verifying.comparison import Comparison, Verification, compare, require_gradients
from lorapass.verifying.reference import Reference, Step
from lorapass.verifying.samples import ragged_batch, randomize_adapter, silence_randomness
from lorapass.verifying.subjects import Subject


def verify():
    pass


def run_and_compare(
    subject: Subject, plan: Plan, batch: Mapping[str, Any]
) -> tuple[Comparison, nn.Module]:
    """A collective call, in which rank 0 alone runs the reference. Also gives the model."""
    model = subject.transformed(plan).train()
    silence_randomness(model)
    randomize_adapter(model, plan)
    adapter, decisions = adapter_state(model), compiled_of(model).decisions
    actual = Step(float(step(model, batch)), adapter_state(model, grads=True))
    is_distributed, comparison = plan.world_size > 1, None
    steps = from_everyone(actual) if is_distributed else [actual]
    with failing_together(is_distributed):
        if not any(decisions.place):
            plain = subject.plain()
            silence_randomness(plain)
            reference = Reference(plain, decisions, subject.is_decoded)
            expected = reference.step(adapter, batch)
            require_gradients(expected)
            is_exact = plan.precision == "fp32"
            rounded = None if is_exact else reference.step(adapter, batch, torch.bfloat16)
            comparison = compare(plan.precision, steps, expected, rounded)
    comparison = from_everyone(comparison)[0] if is_distributed else comparison
    assert comparison is not None
    return comparison, model
