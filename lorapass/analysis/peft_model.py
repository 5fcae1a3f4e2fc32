"""`inspect` of a PEFT model: what `torch.compile(model, backend="lorapass")` does to it."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from lorapass.bind.bitsandbytes import is_linear_4bit, packed_weights
from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.capture.example_inputs import Example, guess_examples, named_example
from lorapass.capture.repeated_layers import LayerPattern, find_layer_pattern
from lorapass.capture.weightless import weightless_copy
from lorapass.config.plan import Plan, checked_plan
from lorapass.decide.decisions import Decisions, Parameter, Pipeline, SiteDecision
from lorapass.decide.find_linears import Linear, find_linears
from lorapass.distributed.coordinate import MeshCoordinate
from lorapass.errors import ModelError, PlanError
from lorapass.execution.plain_model import analysis_copy
from lorapass.passes.analysis.weight_usage import parameter_usage
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.format import WeightFormat

_SETTINGS = ("precision", "recompute")
_FACTORS = (".lora_A.", ".lora_B.")


def is_peft_model(model: Any) -> bool:
    """Whether it is a module with any layer of PEFT's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(type(module).__module__.partition(".")[0] == "peft" for module in modules)


def peft_plan(plan: Plan | None) -> Plan:
    """The plan as that backend takes it: it chooses no recomputation, and no other setting."""
    plan, default = checked_plan(plan), Plan()
    for name in (field.name for field in dataclasses.fields(Plan) if field.name not in _SETTINGS):
        if getattr(plan, name) != getattr(default, name):
            raise PlanError(
                f"{name}={getattr(plan, name)!r} does not apply to a PEFT model, where "
                f"backend='lorapass' takes only {' and '.join(_SETTINGS)}: pass the plain model"
            )
    return dataclasses.replace(plan, recompute="full" if plan.recompute == "full" else "none")


def describe_peft_model(
    model: nn.Module, plan: Plan, example: Example | None, few_layers: int | None
) -> tuple[nn.Module, Decisions, LayerPattern]:
    """A weightless copy to trace, its linears and adapters as decisions, and its layers."""
    plain: Any = analysis_copy(model)
    base = plain.get_base_model() if hasattr(plain, "get_base_model") else plain
    try:
        recorded = dry_run(
            plain, guess_examples(base) if example is None else [named_example(base, example)]
        )
    except DryRunError as error:
        what = "any guessed input: pass example=" if example is None else "the given example"
        raise ModelError(f"the model does not run on {what} ({error})") from None
    formats = {path: weight.format for path, weight in packed_weights(model).items()}
    sites = tuple(
        _site_of(model, linear, formats)
        for linear in find_linears(plain, parameter_usage(recorded.program))
        if not any(factor in linear.parameter for factor in _FACTORS)
    )
    trained = {
        path: Parameter(path, tuple(parameter.shape), parameter.dtype)
        for path, parameter in model.named_parameters()
        if parameter.requires_grad and not any(factor in path for factor in _FACTORS)
    }
    quant = next((format.quant for format in formats.values()), "none")
    rank = max((site.rank for site in sites), default=0) or plan.rank
    plan = dataclasses.replace(plan, quant=quant, rank=rank, int8_backward="off")
    decisions = Decisions(
        plan, MeshCoordinate(), sites, (), Pipeline(), (), recorded.example, None,
        trained, tuple(trained),
    )  # fmt: skip
    pattern = LayerPattern()
    if few_layers is not None:
        pattern = find_layer_pattern(plain, recorded.example, few_layers)
    return _traceable_copy(model), decisions, pattern


def _site_of(model: nn.Module, linear: Linear, formats: Mapping[str, WeightFormat]) -> SiteDecision:
    """A linear under the name of PEFT's wrapper, with the rank of its active adapters together."""
    name, rank = linear.name.removesuffix(".base_layer"), 0
    if name != linear.name:
        wrapper: Any = model.get_submodule(name)
        rank = sum(getattr(wrapper, "r", {}).get(each, 0) for each in wrapper.active_adapters)
    format = formats.get(linear.parameter, Dense(*linear.shape))
    site = Site(format, linear.transposed, experts=linear.experts)
    return SiteDecision(name, linear.parameter, linear.shared_as, site, rank)


def _traceable_copy(model: nn.Module) -> nn.Module:
    """A weightless copy that trains what the model trains, and has its 4-bit weights."""
    weightless = weightless_copy(model)
    for own, stub in zip(model.parameters(), weightless.parameters(), strict=True):
        stub.requires_grad_(own.requires_grad)
    module: Any
    for path, module in model.named_modules():
        if is_linear_4bit(module):  # bitsandbytes cannot run on a stub.
            weight = module.weight if module.weight.is_cpu else copy.deepcopy(module.weight).cpu()
            layer = weightless.get_submodule(path)
            layer.weight = weight
            layer.register_buffer("scales", weight.quant_state.absmax)  # To count their bytes.
    return weightless
