"""A bound layer: the model's own module, with a property where its weight was.

Its `forward` stays, so no spelling of a linear needs code of its own. For a weight named `w` it
holds `w_quantized` (or still `w`, if unquantized), `w_lora_A`, `w_lora_B` and `w_salt`.

A weight of another pipeline stage is *absent*: it and its adapter are stubs that take no memory and
are neither parameters nor buffers, so that every rank traces the same graph.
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
    is_absent: bool,
) -> None:
    """Replace a weight by `stored`, which the model will go on seeing as `dtype`."""
    slots, is_own_tensor = Slots.of(attribute), site.format.is_quantized or is_absent
    if is_own_tensor:
        delattr(module, attribute)
        # Empty, it follows `module.to(dtype)` in the weight's place.
        module.register_buffer(slots.like, stored.new_empty(0, dtype=dtype), persistent=False)
    if is_absent:
        module.__dict__[slots.quantized] = stored
    elif site.format.is_quantized:
        module.register_buffer(slots.quantized, stored)
    if adapter is not None:
        for slot, values in zip((slots.a, slots.b), adapter, strict=True):
            holder: Any = module.__dict__ if is_absent else module._parameters
            holder[slot] = nn.Parameter(values.to(stored.device))
        if site.dropout:
            salts = torch.tensor(salt, device=stored.device)
            module.register_buffer(slots.salt, salts, persistent=False)
    setattr(module, slots.site, site.encode())
    kind = _Kind(attribute, is_own_tensor, adapter is not None, bool(site.dropout))
    base: Any
    base, kinds = getattr(type(module), "_bound_as", (type(module), ()))
    module.__class__ = _bound_class(base, (*kinds, kind))


def stored_weight(module: nn.Module, attribute: str) -> Tensor:
    """The tensor that holds a weight, bound or not."""
    stored = getattr(module, Slots.of(attribute).quantized, None)
    stored = module._parameters.get(attribute) if stored is None else stored
    return module.__dict__[attribute] if stored is None else stored


def make_absent(module: nn.Module, attribute: str, stub: nn.Parameter) -> None:
    del module._parameters[attribute]
    module.__dict__[attribute] = stub


def unbind_weights(twin: nn.Module) -> None:
    """Undo binding on a weightless twin: each weight is a whole stub again, tied as it was."""
    restored: dict[int, Any] = {}
    for module in twin.modules():
        base, kinds = getattr(type(module), "_bound_as", (type(module), ()))
        module.__class__ = base
        for kind in kinds:
            slots, stored = Slots.of(kind.attribute), stored_weight(module, kind.attribute)
            stub = getattr(module, slots.like, stored).new_zeros(())
            whole = nn.Parameter(stub.expand(Site.decode(getattr(module, slots.site)).shape), False)
            is_whole = stored.shape == whole.shape and isinstance(stored, nn.Parameter)
            module._parameters[kind.attribute] = restored.setdefault(
                id(stored), stored if is_whole else whole
            )
            for slot in filter(functools.partial(hasattr, module), slots):
                delattr(module, slot)
        for name in [name for name, v in vars(module).items() if isinstance(v, nn.Parameter)]:
            module._parameters[name] = module.__dict__.pop(name)


class _Kind(NamedTuple):
    attribute: str
    is_own_tensor: bool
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
    attribute, is_own_tensor, adapted, drops = kind
    stored_at, a_at, b_at, salt_at, site_at, like_at = Slots.of(attribute)

    def weight(module: Any) -> Tensor:
        stored = getattr(module, stored_at) if is_own_tensor else module._parameters[attribute]
        dtype = module._buffers[like_at].dtype if is_own_tensor else stored.dtype
        a = b = salt = None
        if adapted:
            a, b = getattr(module, a_at), getattr(module, b_at)
            if drops and module.training:
                salt = module._buffers[salt_at]
        read = _site_weight if torch.compiler.is_dynamo_compiling() else lazy_weight
        return read(stored, a, b, salt, getattr(module, site_at), dtype)

    return property(weight)
