"""Change the model, once, as the decisions say."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapass.capture.twin import stub_like
from lorapass.compiler.decisions import Decisions, SiteDecision
from lorapass.compiler.layers import Slots, bind_weight, make_absent, stored_weight
from lorapass.errors import ModelError
from lorapass.runtime.dropout import stable_hash
from lorapass.runtime.quantization import quantize, take_shard
from lorapass.runtime.sharding import COLUMN

# Gives a parameter's values, from its first path and the parameter as the model has it now.
Source = Callable[[str, nn.Parameter], Tensor]


def bind(model: nn.Module, decisions: Decisions, source: Source) -> None:
    """Quantize and adapt. Nothing changes until every weight has been read and accepted."""
    _bind(model, decisions, source, weightless=False)


def bind_twin(twin: nn.Module, decisions: Decisions) -> None:
    """The same for a weightless twin, whose new tensors are stubs too."""
    _bind(twin, decisions, lambda name, parameter: parameter, weightless=True)


def owner_of(model: nn.Module, parameter: str) -> tuple[nn.Module, str]:
    path, _, attribute = parameter.rpartition(".")
    return model.get_submodule(path), attribute


def adapter_parameters(model: nn.Module, site: SiteDecision) -> tuple[nn.Parameter, nn.Parameter]:
    module, attribute = owner_of(model, site.parameter)
    slots = Slots.of(attribute)
    return getattr(module, slots.a), getattr(module, slots.b)


def weight_names(model: nn.Module, decisions: Decisions) -> dict[int, str]:
    """By the id of the tensor that holds it: each site's name, and each staged weight's path."""
    paths = {path: path for path in decisions.pipeline.holders}
    paths |= {site.parameter: site.name for site in (*decisions.tables, *decisions.sites)}
    return {id(stored_weight(*owner_of(model, path))): name for path, name in paths.items()}


@dataclass(frozen=True)
class _Prepared:
    """What stands for one parameter from now on, and the dtype that the model sees."""

    stored: Tensor
    dtype: torch.dtype
    is_absent: bool


def _bind(model: nn.Module, decisions: Decisions, source: Source, weightless: bool) -> None:
    plan = decisions.plan
    changed = [site for site in (*decisions.tables, *decisions.sites) if site.changes_layer]
    decision_of = {site.shared_as: site for site in changed}
    prepared: dict[str, _Prepared] = {}
    for name, parameter in model.named_parameters():
        is_absent = not (weightless or decisions.holds(name))
        is_stub = weightless or is_absent
        values = stub_like(parameter) if is_stub else source(name, parameter).detach()
        widens = plan.precision == "fp32" and values.is_floating_point()
        dtype = torch.float32 if widens else values.dtype
        stored = _stored(values, dtype, decision_of.get(name), is_stub)
        prepared[name] = _Prepared(stored, dtype, is_absent)

    _install(model, {id(parameter): prepared[n] for n, parameter in model.named_parameters()})
    if plan.precision == "fp32":
        _widen_buffers(model)
    for site in changed:
        ready, salt = prepared[site.shared_as], stable_hash(site.name)
        is_stub = weightless or ready.is_absent
        adapter = _initial_adapter(site, plan.seed, is_stub) if site.rank else None
        owner = owner_of(model, site.parameter)
        bind_weight(*owner, site.site, ready.stored, ready.dtype, adapter, salt, ready.is_absent)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        # This rank's stage has no adapter, and torch's optimizers refuse an empty list.
        model.register_parameter("no_adapter_here", nn.Parameter(torch.empty(0)))


def _stored(
    values: Tensor, dtype: torch.dtype, decision: SiteDecision | None, is_stub: bool
) -> Tensor:
    """This rank's part of a weight: quantized bytes, or else a frozen parameter."""
    site = decision.site if decision else None
    if decision and site and site.format.is_quantized:
        if is_stub:
            return torch.zeros((), dtype=torch.uint8).expand(site.format.sections.end)
        if values.numel() and not all(bound.isfinite() for bound in values.aminmax()):
            raise ModelError(f"{decision.parameter} holds NaN or infinity, and cannot be quantized")
        whole = quantize(values.T if site.transposed else values, site.whole_format)
        return whole if site.sharding is None else take_shard(whole, site.whole_format, site.format)
    if site and site.sharding is not None:
        dim = int(site.transposed == (site.sharding.role == COLUMN))
        if is_stub:
            values = values.narrow(dim, 0, site.sharding.own_count)
        else:  # A view would keep the whole weight alive.
            values = site.sharding.take(values, dim).clone(memory_format=torch.contiguous_format)
    return nn.Parameter(stub_like(values, dtype) if is_stub else values.to(dtype), False)


def _install(model: nn.Module, prepared: dict[int, _Prepared]) -> None:
    """Put the unquantized parameters in place. Those that were tied stay tied."""
    for module in model.modules():
        for name, parameter in list(module._parameters.items()):
            ready = prepared.get(id(parameter))
            if ready is None or not isinstance(ready.stored, nn.Parameter):
                continue
            if ready.is_absent:
                make_absent(module, name, ready.stored)
            else:
                module._parameters[name] = ready.stored


def _widen_buffers(model: nn.Module) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in (torch.bfloat16, torch.float16):
                setattr(module, name, buffer.float())


def _initial_adapter(decision: SiteDecision, seed: int, weightless: bool) -> tuple[Tensor, Tensor]:
    """PEFT's distribution, drawn from the seed and the site's name alone."""
    format = decision.site.whole_format
    a_shape, b_shape = (decision.rank, format.cols), (format.rows, decision.rank)
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    if weightless:
        return zero.expand(a_shape), zero.expand(b_shape)
    generator = torch.Generator().manual_seed(stable_hash(seed, decision.name))
    bound = 1 / math.sqrt(max(format.cols, 1))
    a = zero.new_empty(a_shape).uniform_(-bound, bound, generator=generator)
    return a, zero.new_zeros(b_shape)
