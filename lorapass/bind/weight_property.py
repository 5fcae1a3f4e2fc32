"""A bound layer: the model's own module, with a property where its weight was.

Its `forward` stays, so no spelling of a linear needs code of its own. For a weight named `w` it
holds `w_quantized` (or still `w`, if unquantized), `w_lora_A`, `w_lora_B` and `w_salt`, and under
DoRA `w_lora_magnitude` and `w_norms`.

A layer that calls transformers' hooks for recurrent kernels gets methods that call our ops instead.

A weight of another pipeline stage is *absent*: it and its adapter are stubs that take no memory and
are neither parameters nor buffers, so that every rank traces the same graph.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorapass.capture.kernel_hooks.rerouting import rerouting_of
from lorapass.errors import ModelError
from lorapass.runtime.core.lazy_tensor import WRITTEN_WEIGHT, LazyTensor, Recipe
from lorapass.runtime.eager.bound_weight import lazy_weight
from lorapass.runtime.ops.linear.site import Site

_site_weight = torch.ops.lorapass.site_weight.default
_adapted_norms = torch.ops.lorapass.adapted_norms.default


class Slots(NamedTuple):
    """The names under which a bound layer holds the parts of one weight."""

    quantized: str
    a: str
    b: str
    magnitude: str
    norms: str
    salt: str
    site: str
    like: str

    @staticmethod
    def of(attribute: str) -> "Slots":
        parts = ("quantized", "lora_A", "lora_B", "lora_magnitude", "norms", "salt", "site", "like")
        return Slots(*(f"{attribute}_{part}" for part in parts))


def bind_weight(
    module: nn.Module,
    attribute: str,
    site: Site,
    stored: Tensor,
    dtype: torch.dtype,
    adapter: Sequence[Tensor],
    salt: int,
    is_absent: bool,
) -> None:
    """Replace a weight by `stored`, which the model will go on seeing as `dtype`.

    `adapter` is empty, or `A` and `B`, and under DoRA also the norm of each output's weights.
    """
    slots, is_own_tensor = Slots.of(attribute), site.format.is_quantized or is_absent
    if is_own_tensor:
        delattr(module, attribute)
        # Empty, it follows `module.to(dtype)` in the weight's place.
        module.register_buffer(slots.like, stored.new_empty(0, dtype=dtype), persistent=False)
    if is_absent:
        module.__dict__[slots.quantized] = stored
    elif site.format.is_quantized:
        module.register_buffer(slots.quantized, stored)
    holder: Any = module.__dict__ if is_absent else module._parameters
    for slot, values in zip((slots.a, slots.b, slots.magnitude), adapter, strict=False):
        holder[slot] = nn.Parameter(values.to(stored.device))
    if len(adapter) > 2:
        module.register_buffer(
            slots.norms, adapter[2].to(stored.device, copy=True).view(torch.int32)
        )
    if adapter and site.dropout:
        module.register_buffer(
            slots.salt, torch.tensor(salt, device=stored.device), persistent=False
        )
    setattr(module, slots.site, site.encode())
    bind_class(module, _WeightSpec(attribute, is_own_tensor, len(adapter), bool(site.dropout)))


def bind_trained(module: nn.Module, attribute: str, dtype: torch.dtype) -> None:
    """Let the model see as `dtype` an fp32 parameter, whose updates half precision would lose."""
    like = stored_weight(module, attribute).new_empty(0, dtype=dtype)
    module.register_buffer(Slots.of(attribute).like, like, persistent=False)
    bind_class(module, _WeightSpec(attribute, is_trained=True))


def bind_class(module: nn.Module, *added: "_WeightSpec") -> None:
    """Give a module the class that calls our recurrent ops, and has these properties as well."""
    base: Any
    base, specs = getattr(type(module), "_bound_as", (type(module), ()))
    module.__class__ = _bound_class(base, (*specs, *added), rerouting_of(base).methods)


def stored_weight(module: nn.Module, attribute: str) -> Tensor:
    """The tensor that holds a weight, bound or not."""
    stored = getattr(module, Slots.of(attribute).quantized, None)
    stored = module._parameters.get(attribute) if stored is None else stored
    return module.__dict__[attribute] if stored is None else stored


def seen_dtype(module: nn.Module, attribute: str) -> torch.dtype:
    """The dtype that a weight has for the model, whatever it is stored in."""
    return getattr(module, Slots.of(attribute).like, stored_weight(module, attribute)).dtype


def make_absent(module: nn.Module, attribute: str, stub: nn.Parameter) -> None:
    """Replace a parameter by a stub that is no longer among the module's parameters."""
    del module._parameters[attribute]
    module.__dict__[attribute] = stub


def unbind_weights(weightless: nn.Module) -> None:
    """Undo binding on a weightless copy, but for the bound weights themselves, which are gone."""
    for module in weightless.modules():
        base, specs = getattr(type(module), "_bound_as", (type(module), ()))
        module.__class__ = base
        for slot in (slot for spec in specs for slot in Slots.of(spec.attribute)):
            if hasattr(module, slot):
                delattr(module, slot)
        for name in [name for name, v in vars(module).items() if isinstance(v, nn.Parameter)]:
            del module.__dict__[name]


class _WeightSpec(NamedTuple):
    """What the property for one weight has to do. Layers that agree in it share a class."""

    attribute: str
    is_own_tensor: bool = False
    adapter_tensors: int = 0
    drops: bool = False
    is_trained: bool = False


@functools.cache
def _bound_class(base: Any, specs: tuple[_WeightSpec, ...], methods: Any) -> type[nn.Module]:
    """The subclass of `base` that has a property for each of these weights, and these methods."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        return _new_bound, (base, specs), module.__getstate__()

    def register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if any(spec.attribute == name and spec.is_own_tensor for spec in specs):
            raise ModelError(WRITTEN_WEIGHT)
        base.register_parameter(module, name, param)

    members: dict[str, Any] = {spec.attribute: _weight_property(spec) for spec in specs}
    members["register_parameter"] = register_parameter
    extras = {"_bound_as": (base, specs), "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), {**dict(methods), **members, **extras})


def _new_bound(base: Any, specs: tuple[_WeightSpec, ...]) -> nn.Module:
    return object.__new__(_bound_class(base, specs, rerouting_of(base).methods))


def _weight_property(spec: _WeightSpec) -> property:
    # Dynamo traces the getter for each linear, so it does as little as it can.
    attribute, is_own_tensor, adapter_tensors, drops, is_trained = spec
    stored_at, a_at, b_at, magnitude_at, norms_at, salt_at, site_at, like_at = Slots.of(attribute)

    def trained(module: Any) -> Tensor:
        holder = module._parameters if attribute in module._parameters else module.__dict__
        stored, dtype = holder[attribute], module._buffers[like_at].dtype
        if torch.compiler.is_dynamo_compiling() or stored.dtype == dtype:
            return stored.to(dtype)
        return _rounded_copy(stored, dtype)

    def weight(module: Any) -> Tensor:
        stored = getattr(module, stored_at) if is_own_tensor else module._parameters[attribute]
        dtype = module._buffers[like_at].dtype if is_own_tensor else stored.dtype
        site, a, b, salt, rescale = getattr(module, site_at), None, None, None, None
        if adapter_tensors:
            a, b = getattr(module, a_at), getattr(module, b_at)
            if drops and module.training:
                salt = module._buffers[salt_at]
            if adapter_tensors > 2:
                norms = _adapted_norms(
                    stored, a.detach(), b.detach(), module._buffers[norms_at], site
                )
                rescale = getattr(module, magnitude_at) / norms
        read = _site_weight if torch.compiler.is_dynamo_compiling() else lazy_weight
        return read(stored, a, b, salt, site, dtype, rescale)

    return property(trained if is_trained else weight, _refuse_assignment)


@torch.compiler.disable
def _rounded_copy(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A trained weight in the model's dtype. A write to it would be lost, and is refused."""
    with torch.enable_grad():
        recipe = Recipe(lambda each: each.to(dtype), [stored], stored.shape, dtype, is_weight=True)
        return LazyTensor.of(recipe)


def _refuse_assignment(module: nn.Module, value: Any) -> None:
    raise ModelError(WRITTEN_WEIGHT)
