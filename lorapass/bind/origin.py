"""Where a transformed model's frozen tensors came from, and which of them no base could restore.

A tensor is *foreign* if the checkpoint that its model names lacks it or has other values, or if it
lies outside any transformers model. Foreign tensors are saved with the adapter, as are those that
change later. A model that is large and mostly foreign is its own base.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from lorapass.bind.weight_property import Slots
from lorapass.decide.decisions import Decisions
from lorapass.decide.declared_classes import ORIGIN_ATTRIBUTE, declared_classes
from lorapass.runtime.quant.packed import Packed
from lorapass.utils.fingerprints import as_plain, checksum, differ, sample
from lorapass.utils.wrapped_models import is_pretrained, joined

if TYPE_CHECKING:
    from lorapass.pretrained.declared import Declared

SMALL_MODEL_BYTES = 2**26

# Gives the values of the parameter at a path.
Source = Callable[[str], Tensor | Packed]


@dataclass(eq=False)
class Origin:
    """What binding notes of a model's frozen tensors, all by path.

    `originals` has the foreign weights as they were before quantization. `samples` are of the whole
    parameters as they arrived, and `checksums` of what this rank holds. `declared` has the
    transformers models that are the text part of a larger one.
    """

    foreign: set[str] = field(default_factory=set)
    is_own_base: bool = False
    originals: dict[str, Tensor] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, tuple[torch.dtype, int]] = field(default_factory=dict)
    declared: dict[str, "Declared"] = field(default_factory=dict)

    @classmethod
    def before_binding(cls, model: nn.Module, decisions: Decisions, source: Source) -> Self:
        origin = cls(declared=declared_classes(model))
        if any(parameter.is_meta for parameter in model.parameters()):
            return origin  # Its source is the checkpoint.
        tensors = _state(model)
        foreign = tensors.keys() - _in_a_base(model, "", source)
        is_small = sum(tensors[path].nbytes for path in foreign) <= SMALL_MODEL_BYTES
        origin.is_own_base = not is_small and _are_most(foreign, tensors)
        origin.foreign = set() if origin.is_own_base else foreign
        for site in decisions.sites:
            if site.site.format.is_quantized and site.parameter in origin.foreign:
                values = source(site.shared_as)
                if isinstance(values, Tensor):
                    origin.originals[site.parameter] = values.detach().cpu()
        return origin

    def attach(self, model: nn.Module, decisions: Decisions) -> None:
        """Put it on the model, once that is bound."""
        self.checksums = {p: checksum(t) for p, t in plain_tensors(model, decisions).items()}
        for path, parameter in decisions.parameters.items():
            if parameter.shared_as in self.samples:
                self.samples[path] = self.samples[parameter.shared_as]
        vars(model)[ORIGIN_ATTRIBUTE] = self

    def has_changed(self, path: str, tensor: Tensor) -> bool:
        """Whether a tensor has changed since binding. After rounding, only the sample can tell."""
        if path not in self.checksums:
            return True
        if (dtype := self.checksums[path][0]) == tensor.dtype:
            return self.checksums[path] != checksum(tensor)
        cast_back = tensor.detach().to(dtype)
        if self.checksums[path] == checksum(cast_back) and bool((cast_back == tensor).all()):
            return False
        before = self.samples.get(path)
        return tensor.requires_grad or before is None or differ(as_plain(before), sample(tensor))


def origin_of(model: nn.Module) -> Origin:
    return vars(model).setdefault(ORIGIN_ATTRIBUTE, Origin())


def plain_tensors(model: nn.Module, decisions: Decisions) -> dict[str, Tensor]:
    """This rank's part of the plain model's state, but for what the plan trains or quantizes."""
    ours = {slot for path in decisions.parameters for slot in Slots.of(path)}
    ours.update(decisions.trained)
    return {path: tensor for path, tensor in _state(model).items() if path not in ours}


def _state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of `state_dict`, with no hook run, and a module held twice listed once."""
    return {
        joined(path, name): tensor
        for path, module in model.named_modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
        if tensor.layout == torch.strided and tensor.numel()
    }


def _are_most(paths: Iterable[str], tensors: dict[str, Tensor]) -> bool:
    matrices = {path for path, tensor in tensors.items() if tensor.ndim > 1}
    return 2 * len(matrices.intersection(paths)) > len(matrices)


def _in_a_base(module: nn.Module, path: str, source: Source) -> set[str]:
    """The tensors below `path` that need no saving. A model built from a config is its own base."""
    if is_pretrained(module):
        tensors = _state(module)
        if not any(getattr(each, "name_or_path", "") for each in module.modules()):
            return {joined(path, name) for name in tensors}
        from lorapass.pretrained.comparing import same_as_checkpoint

        def values_of(name: str) -> Tensor | Packed:
            is_parameter = isinstance(tensors[name], nn.Parameter)
            return source(joined(path, name)) if is_parameter else tensors[name]

        same = same_as_checkpoint(module, tensors, values_of)
        if _are_most(same, tensors):
            return {joined(path, name) for name in same}
    children = module.named_children()
    found = set().union(*(_in_a_base(each, joined(path, name), source) for name, each in children))
    if isinstance(module._parameters.get("weight"), Tensor):
        weight = joined(path, "weight")
        # What arrives quantized keeps its bytes, which saving its values would not ensure.
        found |= {weight} if isinstance(source(weight), Packed) else set()
    return found
