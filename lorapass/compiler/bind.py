"""Change the model, once, as the decisions say."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapass.capture.twin import stub_like
from lorapass.compiler.decide import Decisions, SiteDecision
from lorapass.compiler.layers import Slots, bind_weight
from lorapass.errors import ModelError
from lorapass.runtime.dropout import stable_hash
from lorapass.runtime.quantization import quantize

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


def stored_weights(model: nn.Module, decisions: Decisions) -> Iterator[tuple[str, Tensor]]:
    """Each site's name and the tensor that holds its frozen weight."""
    for site in decisions.sites:
        module, attribute = owner_of(model, site.parameter)
        stored = module._buffers.get(Slots.of(attribute).quantized)
        stored = module._parameters[attribute] if stored is None else stored
        assert stored is not None
        yield site.name, stored


@dataclass(frozen=True)
class _Prepared:
    values: Tensor
    dtype: torch.dtype


def _bind(model: nn.Module, decisions: Decisions, source: Source, weightless: bool) -> None:
    plan = decisions.plan
    sites_of: dict[int, list[SiteDecision]] = defaultdict(list)
    for site in decisions.sites:
        sites_of[id(getattr(*owner_of(model, site.parameter)))].append(site)

    prepared = {}
    for name, parameter in model.named_parameters():
        values = source(name, parameter).detach()
        widens = plan.precision == "fp32" and values.is_floating_point()
        dtype = torch.float32 if widens else values.dtype
        sites = sites_of.get(id(parameter))
        if sites and sites[0].site.format.is_quantized:
            values = _quantized(values, sites[0], weightless)
        else:
            values = stub_like(values, dtype) if weightless else values.to(dtype)
        prepared[id(parameter)] = _Prepared(values, dtype)

    originals = {site.name: getattr(*owner_of(model, site.parameter)) for site in decisions.sites}
    quantized = {key for key, sites in sites_of.items() if sites[0].site.format.is_quantized}
    _install(model, {key: p.values for key, p in prepared.items() if key not in quantized})
    if plan.precision == "fp32":
        _widen_buffers(model)
    for site in decisions.sites:
        if site.changes_layer:
            module, attribute = owner_of(model, site.parameter)
            ready = prepared[id(originals[site.name])]
            stored = ready.values if site.site.format.is_quantized else getattr(module, attribute)
            adapter = _initial_adapter(site, plan.seed, weightless) if site.rank else None
            salt = stable_hash(site.name)
            bind_weight(module, attribute, site.site, stored, ready.dtype, adapter, salt)


def _quantized(weight: Tensor, decision: SiteDecision, weightless: bool) -> Tensor:
    site = decision.site
    if weightless:
        return torch.zeros((), dtype=torch.uint8).expand(site.format.sections.end)
    if weight.numel() and not all(bound.isfinite() for bound in weight.aminmax()):
        raise ModelError(f"{decision.parameter} holds NaN or infinity, and cannot be quantized")
    return quantize(weight.T if site.transposed else weight, site.format)


def _install(model: nn.Module, values: dict[int, Tensor]) -> None:
    """Give parameters new values and freeze them. Those that were tied stay tied."""
    installed = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in values.items()}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if id(parameter) in installed:
                module._parameters[name] = installed[id(parameter)]


def _widen_buffers(model: nn.Module) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in (torch.bfloat16, torch.float16):
                setattr(module, name, buffer.float())


def _initial_adapter(decision: SiteDecision, seed: int, weightless: bool) -> tuple[Tensor, Tensor]:
    """PEFT's distribution, drawn from the seed and the site's name alone."""
    format = decision.site.format
    a_shape, b_shape = (decision.rank, format.cols), (format.rows, decision.rank)
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    if weightless:
        return zero.expand(a_shape), zero.expand(b_shape)
    generator = torch.Generator().manual_seed(stable_hash(seed, decision.name))
    bound = 1 / math.sqrt(max(format.cols, 1))
    a = zero.new_empty(a_shape).uniform_(-bound, bound, generator=generator)
    return a, zero.new_zeros(b_shape)
