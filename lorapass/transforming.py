"""`transform` and `load`: decide, bind, and put the compiler behind `forward`."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lorapass.capture.dynamo import first_line
from lorapass.capture.twin import weightless_twin
from lorapass.compiler.bind import Source, bind, stored_weights
from lorapass.compiler.decide import Decisions, decide
from lorapass.compiler.forward import CompiledModel, compiled_of, is_transformed
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.sites import arithmetic_for

Model = TypeVar("Model", bound=nn.Module)


def transform(
    model: Model, plan: Plan | None = None, *, example: Mapping[str, Any] | None = None
) -> Model:
    """Quantize and adapt `model` in place, and return it. A refusal leaves it untouched.

    `example` holds keyword arguments of one small call. It is needed only where lorapass cannot
    guess them, and the model has linears that their class does not give away.
    """
    plan = checked_plan(plan)
    check_model(model)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(f"{name} is on the meta device: use lorapass.load, or inspect")
    decisions = decide(twin_of(model), plan, example)
    _compile(model, decisions, lambda name, parameter: parameter)
    return model


def load(name_or_folder: str | os.PathLike[str], plan: Plan | None = None) -> Any:
    """A transformed Hugging Face model, in training mode, read one tensor at a time."""
    from lorapass.pretrained import open_pretrained

    plan = checked_plan(plan)
    pretrained = open_pretrained(name_or_folder)
    model = pretrained.skeleton()
    decisions = decide(twin_of(model), plan)
    weights = pretrained.weights(model)
    for name, buffer in model.named_buffers():
        if name in weights.names:
            buffer.copy_(weights.read(name))
    _compile(model, decisions, lambda name, parameter: weights.read(name).to(parameter.dtype))
    return model.train()


def describe(model: nn.Module) -> str:
    """One line on the kernel path and the arithmetic that run."""
    return describe_kernel(*_plan_and_device(model))


def resolved_choices(model: nn.Module) -> dict[str, Any]:
    """What the plan's "auto" settings come to, for this model on this machine."""
    plan, device = _plan_and_device(model)
    return {
        "kernel": kernel_for(device).name,
        "arithmetic": _arithmetic_name(plan, device),
        "recompute": "full" if plan.recompute == "full" else "none",
    }


def describe_kernel(plan: Plan, device: torch.device) -> str:
    arithmetic, threads = _arithmetic_name(plan, device), torch.get_num_threads()
    return f"kernel {kernel_for(device).name}, {arithmetic} matmuls, {threads} threads"


def _arithmetic_name(plan: Plan, device: torch.device) -> str:
    return str(arithmetic_for(plan.precision, device)).removeprefix("torch.")


def _plan_and_device(model: nn.Module) -> tuple[Plan, torch.device]:
    compiled = compiled_of(model)
    _, weight = next(stored_weights(compiled.model, compiled.decisions))
    return compiled.decisions.plan, weight.device


def checked_plan(plan: Plan | None) -> Plan:
    if plan is not None and not isinstance(plan, Plan):
        raise PlanError(f"expected a lorapass.Plan, not a {type(plan).__name__}")
    return Plan() if plan is None else plan


def check_model(model: nn.Module) -> None:
    """Refuse what already has adapters or quantized weights."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"expected an nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        where = name or "the model"
        library = type(module).__module__.partition(".")[0]
        if is_transformed(module):
            raise ModelError(f"{where} is already transformed")
        if library in ("peft", "bitsandbytes"):
            raise ModelError(f"{where} is a {library} module: pass the plain, unquantized model")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"{name} is not initialised yet: call the model once first")


def twin_of(model: nn.Module) -> nn.Module:
    try:
        return weightless_twin(model)
    except Exception as error:
        raise ModelError(f"the model cannot be copied for analysis: {first_line(error)}") from error


def _compile(model: nn.Module, decisions: Decisions, source: Source) -> None:
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    for device in devices or {torch.device("cpu")}:
        kernel_for(device)  # Refuses a bad LORAPASS_KERNEL before anything changes.
    bind(model, decisions, source)
    CompiledModel(model, decisions).install()
    sites = {site.name for site in decisions.sites}
    # A head or a router that stays as it is comes as no surprise.
    if surprises := [skip for skip in decisions.skipped if skip.name not in sites]:
        more = f" (and {len(surprises) - 1} more: see inspect)" if len(surprises) > 1 else ""
        notice(f"{surprises[0].name}: {surprises[0].reason}{more}")
