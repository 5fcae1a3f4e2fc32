"""Change the model, once, as the decisions say."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapass.bind.origin import Origin, Source
from lorapass.bind.weight_property import (
    Slots,
    bind_class,
    bind_trained,
    bind_weight,
    make_absent,
    seen_dtype,
    stored_weight,
)
from lorapass.capture.kernel_hooks.rerouting import rerouted_modules
from lorapass.capture.weightless import stub_like
from lorapass.decide.decisions import Decisions, SiteDecision
from lorapass.errors import ModelError
from lorapass.runtime.core.tensor_type import HALF_DTYPES
from lorapass.runtime.eager.decoding import decoded_base
from lorapass.runtime.kernels.quantize import quantize
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.packed import Packed
from lorapass.runtime.random.dropout_keys import stable_hash
from lorapass.utils.fingerprints import sample

PLACEHOLDER = "no_adapter_here"


def bind(model: nn.Module, decisions: Decisions, source: Source) -> None:
    """Quantize and adapt. Nothing changes until every weight has been read and accepted."""
    origin = Origin.before_binding(model, decisions, source)

    def sampled(path: str) -> Tensor | Packed:
        values = source(path)
        origin.samples[path] = sample(values)
        return values

    _bind(model, decisions, sampled, weightless=False)
    origin.attach(model, decisions)


def bind_weightless(weightless: nn.Module, decisions: Decisions) -> None:
    """Bind a weightless copy, whose new tensors are stubs too."""
    _bind(weightless, decisions, weightless.get_parameter, weightless=True)


def bind_adapter(model: nn.Module, decisions: Decisions, decision: SiteDecision) -> None:
    """Adapt one more linear of a bound model. Under DoRA, a collective call."""
    module, attribute = owner_of(model, decision.parameter)
    site, stored = decision.site, stored_weight(module, attribute)
    is_absent = not decisions.runs(decision)
    adapter = initial_adapter(decision, decisions.plan.seed, is_absent)
    if decisions.plan.dora:
        norms = _norms(stored, site, True) if is_absent else decoded_base(site, stored).norm(dim=1)
        adapter.append(norms)
    dtype = seen_dtype(module, attribute)
    module._parameters.setdefault(attribute, None)  # For binding to take away, once more.
    bind_weight(
        module, attribute, site, stored, dtype, adapter, stable_hash(decision.name), is_absent
    )


@torch.no_grad()
def rebind_values(model: nn.Module, decisions: Decisions, path: str, values: Tensor) -> bool:
    """Give this rank's part of a bound weight other frozen values. False if it has them."""
    shared_as, held = decisions.parameters[path].shared_as, stored_weight(*owner_of(model, path))
    sites = [each for each in (*decisions.tables, *decisions.sites) if each.shared_as == shared_as]
    site = next((each.site for each in sites if each.changes_layer), None)
    if not decisions.holds(shared_as):
        return False
    whole = _whole(path, values.to(held.device), site, False)
    own = _own_part(whole, site, held.dtype, False)
    if torch.equal(held, own):
        return False
    held.copy_(own)
    for each in (each for each in sites if each.rank and decisions.plan.dora):
        norms = model.get_buffer(Slots.of(each.parameter).norms)
        norms.copy_(_norms(whole, each.site, False).view(norms.dtype))
    return True


def owner_of(model: nn.Module, parameter: str) -> tuple[nn.Module, str]:
    """The module that holds the parameter at a path, and its attribute there."""
    path, _, attribute = parameter.rpartition(".")
    return model.get_submodule(path), attribute


def weight_names(model: nn.Module, decisions: Decisions) -> dict[int, str]:
    """The name of each site and each stage's weight, by the id of the tensor that holds it."""
    paths = {path: path for path in decisions.pipeline.holders}
    paths |= {site.parameter: site.name for site in (*decisions.tables, *decisions.sites)}
    return {id(stored_weight(*owner_of(model, path))): name for path, name in paths.items()}


@dataclass(frozen=True)
class _Prepared:
    """What stands for one parameter from now on, and the dtype that the model sees."""

    stored: Tensor
    dtype: torch.dtype
    is_absent: bool
    norms: Tensor | None


def _bind(model: nn.Module, decisions: Decisions, source: Source, weightless: bool) -> None:
    plan = decisions.plan
    changed = [site for site in (*decisions.tables, *decisions.sites) if site.changes_layer]
    site_of = {site.shared_as: site.site for site in changed}
    rescaled = {site.shared_as for site in changed if site.rank and plan.dora}
    prepared: dict[str, _Prepared] = {}
    for path in dict.fromkeys(each.shared_as for each in decisions.parameters.values()):
        parameter = stored_weight(*owner_of(model, path))
        is_absent = not (weightless or decisions.holds(path))
        is_stub = weightless or is_absent
        widens = plan.precision == "fp32" and parameter.is_floating_point()
        dtype = torch.float32 if widens else parameter.dtype
        values = stub_like(parameter) if is_stub else source(path)
        if path in decisions.trained:
            assert isinstance(values, Tensor)
            own = values if is_stub else values.detach().to(torch.float32, copy=True)
            trained = nn.Parameter(_as(own, torch.float32, is_stub))
            prepared[path] = _Prepared(trained, dtype, is_absent, None)
            continue
        site = site_of.get(path)
        whole = _whole(path, values, site, is_stub)
        norms = _norms(whole, site, is_stub) if site and path in rescaled else None
        prepared[path] = _Prepared(_own_part(whole, site, dtype, is_stub), dtype, is_absent, norms)

    for path, each in decisions.parameters.items():
        _install(*owner_of(model, path), prepared[each.shared_as])
    if plan.precision == "fp32":
        _widen_buffers(model)
    for decision in changed:
        ready, salt = prepared[decision.shared_as], stable_hash(decision.name)
        is_elsewhere = decision.rank > 0 and not (weightless or decisions.runs(decision))
        is_absent = ready.is_absent or is_elsewhere
        adapter = initial_adapter(decision, plan.seed, weightless or is_absent)
        adapter += [ready.norms.clone()] if adapter and ready.norms is not None else []
        owner = owner_of(model, decision.parameter)
        bind_weight(*owner, decision.site, ready.stored, ready.dtype, adapter, salt, is_absent)
    for _, module, rerouting in rerouted_modules(model):
        if rerouting.methods:
            bind_class(module)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        # This rank's stage has no adapter, and torch's optimizers refuse an empty list.
        model.register_parameter(PLACEHOLDER, nn.Parameter(torch.empty(0)))


def _whole(path: str, values: Tensor | Packed, site: Site | None, is_stub: bool) -> Tensor:
    """The whole weight in its stored form."""
    if isinstance(values, Packed):
        return values.stored
    if is_stub or site is None or not site.format.is_quantized:
        return values.detach()
    if values.numel() and not all(bound.isfinite() for bound in values.aminmax()):
        raise ModelError(f"{path} holds NaN or infinity, and cannot be quantized")
    return quantized(site, values)


def quantized(site: Site, values: Tensor) -> Tensor:
    """The stored form of a whole weight, given as the model sees it. Each expert stands alone."""
    matrices = values.mT if site.transposed else values
    return site.for_each_matrix(lambda matrix: quantize(matrix, site.whole_format), matrices)


def _norms(whole: Tensor, site: Site, is_stub: bool) -> Tensor:
    """For DoRA, the norm of each output's weights."""
    if is_stub:
        return torch.ones(site.whole_format.rows, dtype=torch.float32)
    return site.whole_format.decode(site.matrix(whole)).norm(dim=1)


def _own_part(whole: Tensor, site: Site | None, dtype: torch.dtype, is_stub: bool) -> Tensor:
    """This rank's part: quantized bytes, or else a frozen parameter."""
    if site and site.format.is_quantized:
        if is_stub:
            return torch.zeros((), dtype=torch.uint8).expand(
                *site.leading, *site.format.stored_shape
            )
        if site.sharding is None:
            return whole
        return site.for_each_matrix(lambda m: site.format.cut_from(m), whole)
    if site and site.sharding is not None:
        if is_stub:
            whole = whole.narrow(site.sharded_dim, 0, site.sharding.own_count)
        else:  # A view would keep the whole weight alive.
            whole = site.sharding.take(whole, site.sharded_dim)
            whole = whole.clone(memory_format=torch.contiguous_format)
    return nn.Parameter(_as(whole, dtype, is_stub), requires_grad=False)


def _as(values: Tensor, dtype: torch.dtype, is_stub: bool) -> Tensor:
    return stub_like(values, dtype) if is_stub else values.to(dtype)


def _install(module: nn.Module, attribute: str, ready: _Prepared) -> None:
    if not isinstance(ready.stored, nn.Parameter):
        return
    if ready.is_absent:
        make_absent(module, attribute, ready.stored)
    else:
        module._parameters[attribute] = ready.stored
    if ready.stored.dtype != ready.dtype:
        bind_trained(module, attribute, ready.dtype)


def _widen_buffers(model: nn.Module) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in HALF_DTYPES:
                setattr(module, name, buffer.float())


def initial_adapter(decision: SiteDecision, seed: int, weightless: bool) -> list[Tensor]:
    """`A` and `B` in PEFT's distribution, drawn from the seed and the site's name alone."""
    if not decision.rank:
        return []
    format, (a_shape, b_shape) = decision.site.whole_format, decision.adapter_shapes
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    if weightless:
        return [zero.expand(a_shape), zero.expand(b_shape)]
    generator = torch.Generator().manual_seed(stable_hash(seed, decision.name))
    bound = 1 / math.sqrt(max(format.cols, 1))
    a = zero.new_empty(a_shape).uniform_(-bound, bound, generator=generator)
    return [a, zero.new_zeros(b_shape)]
