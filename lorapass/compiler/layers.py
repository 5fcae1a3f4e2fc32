"""A bound layer: the model's own module, with a property where its weight was.

Its `forward` stays, so no spelling of a linear needs code of its own. For a weight named `w` it
holds `w_quantized` (or still `w`, if unquantized), `w_lora_A`, `w_lora_B` and `w_salt`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorapass.runtime.sites import Site
from lorapass.runtime.weights import lazy_weight

_site_weight = torch.ops.lorapass.site_weight.default


class Slots(NamedTuple):
    """The names under which a bound layer holds the parts of one weight."""

    quantized: str
    a: str
    b: str
    salt: str
    site: str
    like: str

    @staticmethod
    def of(attribute: str) -> "Slots":
        parts = ("quantized", "lora_A", "lora_B", "salt", "site", "like")
        return Slots(*(f"{attribute}_{part}" for part in parts))


def bind_weight(
    module: nn.Module,
    attribute: str,
    site: Site,
    stored: Tensor,
    dtype: torch.dtype,
    adapter: tuple[Tensor, Tensor] | None,
    salt: int,
) -> None:
    """Replace a weight by `stored`, which the model will go on seeing as `dtype`."""
    slots = Slots.of(attribute)
    if site.format.is_quantized:
        delattr(module, attribute)
        module.register_buffer(slots.quantized, stored)
        # Empty, it follows `module.to(dtype)` in the weight's place.
        module.register_buffer(slots.like, stored.new_empty(0, dtype=dtype), persistent=False)
    else:
        module.register_parameter(attribute, _as_frozen_parameter(stored))
    if adapter is not None:
        module.register_parameter(slots.a, nn.Parameter(adapter[0].to(stored.device)))
        module.register_parameter(slots.b, nn.Parameter(adapter[1].to(stored.device)))
        if site.dropout:
            salts = torch.tensor(salt, device=stored.device)
            module.register_buffer(slots.salt, salts, persistent=False)
    setattr(module, slots.site, site.encode())
    kind = _Kind(attribute, site.format.is_quantized, adapter is not None, bool(site.dropout))
    base: Any
    base, kinds = getattr(type(module), "_bound_as", (type(module), ()))
    module.__class__ = _bound_class(base, (*kinds, kind))


def unbind_weights(module: nn.Module) -> None:
    """Undo `bind_weight` on a weightless twin: each quantized weight becomes a stub."""
    if not hasattr(type(module), "_bound_as"):
        return
    module.__class__, kinds = module._bound_as  # type: ignore[misc]
    for kind in kinds:
        slots = Slots.of(kind.attribute)
        if kind.quantized:
            stub = getattr(module, slots.like).new_zeros(())
            shape = Site.decode(getattr(module, slots.site)).shape
            module.register_parameter(kind.attribute, _as_frozen_parameter(stub.expand(shape)))
        for slot in slots:
            if hasattr(module, slot):
                delattr(module, slot)


def _as_frozen_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


class _Kind(NamedTuple):
    attribute: str
    quantized: bool
    adapted: bool
    drops: bool


@functools.cache
def _bound_class(base: Any, kinds: tuple[_Kind, ...]) -> type[nn.Module]:
    def reduce(module: nn.Module, protocol: int) -> Any:
        return _new_bound, (base, kinds), module.__getstate__()

    members = {kind.attribute: _weight_property(kind) for kind in kinds}
    extras = {"_bound_as": (base, kinds), "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), {**members, **extras})


def _new_bound(base: Any, kinds: tuple[_Kind, ...]) -> nn.Module:
    return object.__new__(_bound_class(base, kinds))


def _weight_property(kind: _Kind) -> property:
    # Dynamo traces the getter for each linear, so it does as little as it can.
    attribute, quantized, adapted, drops = kind
    stored_at, a_at, b_at, salt_at, site_at, like_at = Slots.of(attribute)

    def weight(module: Any) -> Tensor:
        stored = module._buffers[stored_at] if quantized else module._parameters[attribute]
        dtype = module._buffers[like_at].dtype if quantized else stored.dtype
        a = b = salt = None
        if adapted:
            a, b = module._parameters[a_at], module._parameters[b_at]
            if drops and module.training:
                salt = module._buffers[salt_at]
        read = _site_weight if torch.compiler.is_dynamo_compiling() else lazy_weight
        return read(stored, a, b, salt, getattr(module, site_at), dtype)

    return property(weight)
