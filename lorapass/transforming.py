"""`transform` and `load`: decide, bind, and put the compiler behind `forward`."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lorapass.capture.dynamo import first_line
from lorapass.capture.twin import weightless_twin
from lorapass.compiler.bind import Source, bind
from lorapass.compiler.decide import decide
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.forward import CompiledModel, compiled_of, is_transformed
from lorapass.distributed.agreement import require_same
from lorapass.distributed.mesh import join, mesh_of
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.sites import activation_dtype, arithmetic_for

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
    join(plan)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(f"{name} is on the meta device: use lorapass.load, or inspect")
    decisions = _decide_together(model, plan, example)
    _compile(model, decisions, lambda name, parameter: parameter)
    return model


def load(name_or_folder: str | os.PathLike[str], plan: Plan | None = None) -> Any:
    """A transformed Hugging Face model, in training mode, read one tensor at a time."""
    from lorapass.pretrained import open_pretrained

    plan = checked_plan(plan)
    join(plan)
    pretrained = open_pretrained(name_or_folder)
    model = pretrained.skeleton()
    # A plan that does not fit is refused before any weight is fetched.
    decisions, tensors = _decide_together(model, plan, None), len(list(model.parameters()))
    weights = pretrained.weights(model)
    if len(list(model.parameters())) != tensors:  # The files have untied some.
        decisions = _decide_together(model, plan, None)
    for name, buffer in model.named_buffers():
        if name in weights.names:
            buffer.copy_(weights.read(name))
    _compile(model, decisions, lambda name, parameter: weights.read(name).to(parameter.dtype))
    return model.train()


def describe(model: nn.Module) -> str:
    """One line on the kernel path and the arithmetic that run."""
    plan, device = _plan_and_device(model)
    group = compiled_of(model).mesh.tp
    ranks = f"; {plan.world_size} ranks" if plan.world_size > 1 else ""
    return describe_kernel(plan, device) + ranks + (f", tp through {group.link}" if group else "")


def resolved_choices(model: nn.Module) -> dict[str, Any]:
    """What the plan's "auto" settings come to, for this model on this machine."""
    plan, device = _plan_and_device(model)
    return {
        "kernel": kernel_for(device).name,
        "arithmetic": _arithmetic_name(plan, device),
        "recompute": "full" if plan.recompute == "full" else "none",
        **({"link": group.link} if (group := compiled_of(model).mesh.tp) else {}),
    }


def describe_kernel(plan: Plan, device: torch.device) -> str:
    arithmetic, threads = _arithmetic_name(plan, device), torch.get_num_threads()
    return f"kernel {kernel_for(device).name}, {arithmetic} matmuls, {threads} threads"


def _arithmetic_name(plan: Plan, device: torch.device) -> str:
    return str(arithmetic_for(plan.precision, device)).removeprefix("torch.")


def _plan_and_device(model: nn.Module) -> tuple[Plan, torch.device]:
    compiled = compiled_of(model)
    return compiled.decisions.plan, compiled.device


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


def _decide_together(model: nn.Module, plan: Plan, example: Mapping[str, Any] | None) -> Decisions:
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    # This refuses a bad LORAPASS_KERNEL before anything changes.
    arithmetics = {arithmetic_for("auto", device) for device in devices or {torch.device("cpu")}}
    if plan.world_size > 1:
        chosen = arithmetics if plan.precision == "auto" else set()
        activations = {"precision='auto'": sorted(str(activation_dtype(a)) for a in chosen)}
        require_same("hardware", activations, PlanError)
        samples = {name: _sample(parameter) for name, parameter in model.named_parameters()}
        require_same("models", samples, ModelError)
    return decide(twin_of(model), plan, example, mesh_of(plan).place)


def _sample(parameter: nn.Parameter) -> str:
    """Enough to tell apart models that the ranks have initialised at random, each for itself."""
    shape = str(list(parameter.shape))
    if parameter.is_meta or not parameter.numel():
        return shape
    return f"{shape} ending in {float(parameter.detach()[(-1,) * parameter.ndim]):.6g}"


def _compile(model: nn.Module, decisions: Decisions, source: Source) -> None:
    bind(model, decisions, source)
    CompiledModel(model, decisions).install()
    sites = {site.name for site in decisions.sites}
    # A head or a router that stays unquantized comes as no surprise.
    if surprises := [s for s in decisions.skipped if s.name not in sites or s.by != "decide"]:
        more = f" (and {len(surprises) - 1} more: see inspect)" if len(surprises) > 1 else ""
        notice(f"{surprises[0].name}: {surprises[0].reason}{more}")
