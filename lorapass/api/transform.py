"""`transform`: decide, bind, and put the compiler behind `forward`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lorapass.bind.bind import PLACEHOLDER, Source, bind, owner_of
from lorapass.bind.bitsandbytes import is_linear_4bit, make_plain, packed_weights
from lorapass.bind.devices import move_the_rest
from lorapass.bind.weight_property import unbind_weights
from lorapass.capture.dynamo import Backend, first_line
from lorapass.capture.transformers_calls import drop_hub_kernels
from lorapass.capture.weightless import weightless_twin
from lorapass.config.plan import Plan
from lorapass.decide.decide import decide
from lorapass.decide.decisions import Decisions
from lorapass.distributed.agreement import from_everyone, require_same
from lorapass.distributed.devices import as_current, describe_device, identity_of
from lorapass.distributed.mesh import join, mesh_of
from lorapass.errors import ModelError, PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of, is_transformed
from lorapass.execution.out_of_memory import explaining_cpu_out_of_memory
from lorapass.execution.outer_backend import OuterBackend
from lorapass.integrations.trainer import trainer_attributes
from lorapass.notices import notice
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.ops.linear.site import activation_dtype, arithmetic_for
from lorapass.runtime.quant.format import WeightFormat

Model = TypeVar("Model", bound=nn.Module)


def transform(
    model: Model, plan: Plan | None = None, *, example: Mapping[str, Any] | None = None
) -> Model:
    """Quantize and adapt `model` in place, and return it. A refusal leaves it untouched.

    `example` holds keyword arguments of one small call. It is needed only where lorapass cannot
    guess them, and the model has linears that their class does not give away.
    """
    _bind_loaded(model, plan, example, traces_itself=True)
    return model


def _bind_loaded(
    model: nn.Module, plan: Plan | None, example: Mapping[str, Any] | None, traces_itself: bool
) -> None:
    plan = checked_plan(plan)
    check_model(model)
    join(plan)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(f"{name} is on the meta device: use lorapass.load, or inspect")
    packed = packed_weights(model)
    formats = {path: weight.format for path, weight in packed.items()}
    decisions = decide_together(model, plan, example, formats)
    make_plain(model)
    compile_model(
        model, decisions, lambda path: packed.get(path) or model.get_parameter(path), traces_itself
    )


def backend(
    model: nn.Module, plan: Plan | None = None, *, example: Mapping[str, Any] | None = None
) -> Backend:
    """Quantize and adapt `model` in place, and return the backend for `torch.compile(model)`."""
    _bind_loaded(model, plan, example, traces_itself=False)
    return OuterBackend(compiled_of(model))


def describe(model: nn.Module) -> str:
    """One line on the kernel path and the arithmetic that run."""
    plan, device = _plan_and_device(model)
    group = compiled_of(model).mesh.tp
    ranks = f"; {plan.world_size} ranks" if plan.world_size > 1 else ""
    return (
        describe_kernel(plan, device)
        + (", int8 backward" if compiled_of(model).int8.is_on(device) else "")
        + ranks
        + (f", tp through {group.link_of(device)}" if group else "")
    )


def resolved_choices(model: nn.Module) -> dict[str, Any]:
    """What the plan's "auto" settings come to, for this model on this machine."""
    plan, device = _plan_and_device(model)
    return {
        "kernel": kernel_for(device).name,
        "arithmetic": _arithmetic_name(plan, device),
        "int8_backward": "on" if compiled_of(model).int8.is_on(device) else "off",
        "recompute": "full" if plan.recompute == "full" else "none",
        **({"link": group.link_of(device)} if (group := compiled_of(model).mesh.tp) else {}),
    }


def describe_kernel(plan: Plan, device: torch.device) -> str:
    arithmetic = _arithmetic_name(plan, device)
    return f"kernel {kernel_for(device).name}, {arithmetic} matmuls, {describe_device(device)}"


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
        if library == "peft":
            raise ModelError(
                f"{where} is a PEFT module: pass the plain model, or keep PEFT and use "
                'torch.compile(model, backend="lorapass")'
            )
        if library == "bitsandbytes" and not is_linear_4bit(module):
            raise ModelError(f"{where} is a bitsandbytes module other than Linear4bit")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"{name} is not initialised yet: call the model once first")


def twin_of(model: nn.Module) -> nn.Module:
    try:
        twin = weightless_twin(model)
    except Exception as error:
        raise ModelError(f"the model cannot be copied for analysis: {first_line(error)}") from error
    make_plain(twin)
    drop_hub_kernels(twin)
    return twin


def plain_twin(model: nn.Module) -> nn.Module:
    """A weightless copy of a transformed model, as it was before."""
    twin, parameters = twin_of(model), compiled_of(model).decisions.parameters
    compiled_of(twin).uninstall()
    unbind_weights(twin)
    twin._parameters.pop(PLACEHOLDER, None)
    stubs: dict[str, nn.Parameter] = {}
    for path, (shared_as, shape, dtype) in parameters.items():
        stub = nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)
        module, attribute = owner_of(twin, path)
        # Set anew, in the model's own order.
        module._parameters.pop(attribute, None)
        module._parameters[attribute] = stubs.setdefault(shared_as, stub)
    return twin


def decide_together(
    model: nn.Module,
    plan: Plan,
    example: Mapping[str, Any] | None = None,
    packed: Mapping[str, WeightFormat] | None = None,
    device: torch.device | None = None,
) -> Decisions:
    """Decide for this rank, once the ranks are known to have the same model.

    `device` is where a model without weights will be.
    """
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    devices = devices or {device or torch.device("cpu")}
    # This refuses a bad LORAPASS_KERNEL before anything changes.
    arithmetics = set()
    for each in devices:
        with as_current(each):
            arithmetics.add(arithmetic_for("auto", each))
    if plan.world_size > 1:
        _require_own_devices(devices)
        chosen = arithmetics if plan.precision == "auto" else set()
        activations = {"precision='auto'": sorted(str(activation_dtype(a)) for a in chosen)}
        require_same("hardware", activations, PlanError)
        samples = {name: _sample(parameter) for name, parameter in model.named_parameters()}
        require_same("models", samples, ModelError)
    if isinstance(example, Mapping):  # It runs on the twin, which is on the CPU.
        example = tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(example))
    return decide(twin_of(model), plan, example, mesh_of(plan).place, packed)


def _require_own_devices(devices: set[torch.device]) -> None:
    require_same("devices", {"the kind": sorted({device.type for device in devices})}, PlanError)
    users: dict[str, int] = {}
    for rank, gpus in enumerate(from_everyone(set(filter(None, map(identity_of, devices))))):
        for gpu in gpus:
            if users.setdefault(gpu, rank) != rank:
                raise PlanError(
                    f"ranks {users[gpu]} and {rank} are on the same GPU, but each needs its own: "
                    "give each rank the GPU that its LOCAL_RANK numbers"
                )


def _sample(parameter: nn.Parameter) -> str:
    """Enough to tell apart models that the ranks have initialised at random, each for itself."""
    shape = str(list(parameter.shape))
    if parameter.is_meta or not parameter.numel():
        return shape
    return f"{shape} ending in {float(parameter.detach()[(-1,) * parameter.ndim]):.6g}"


def compile_model(
    model: nn.Module,
    decisions: Decisions,
    source: Source,
    traces_itself: bool = True,
    device: torch.device | None = None,
) -> None:
    """`device` is where `source` puts the weights of a model that has none yet."""
    if device is None and decisions.plan.pp > 1:
        device = next(model.parameters()).device
    with explaining_cpu_out_of_memory("while the weights were quantized"):
        bind(model, decisions, source)
    drop_hub_kernels(model)
    if device is not None and device.type != "cpu":
        move_the_rest(model, device)
    CompiledModel(model, decisions).install(
        traces_itself, trainer_attributes(model, decisions.plan)
    )
    sites = {site.name for site in decisions.sites}
    # A head or a router that stays unquantized comes as no surprise.
    if surprises := [s for s in decisions.skipped if s.name not in sites or s.by != "decide"]:
        more = f" (and {len(surprises) - 1} more: see inspect)" if len(surprises) > 1 else ""
        notice(f"{surprises[0].name}: {surprises[0].reason}{more}")
