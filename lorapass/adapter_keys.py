"""A transformed model's trainable tensors under PEFT's keys."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from lorapass.compiler.bind import owner_of
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.forward import compiled_of
from lorapass.compiler.layers import Slots

PREFIX = "base_model.model."
A, B, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"


class Entry(NamedTuple):
    """`path` leads to the parameter on a rank that `is_here`."""

    key: str
    shape: tuple[int, ...]
    path: str
    is_here: bool


def entries_of(decisions: Decisions) -> Iterator[Entry]:
    """Those of all ranks."""
    for site in (site for site in decisions.sites if site.rank):
        format, slots = site.site.whole_format, Slots.of(site.parameter)
        key, is_here = PREFIX + site.name, decisions.runs(site)
        yield Entry(key + A, (site.rank, format.cols), slots.a, is_here)
        yield Entry(key + B, (format.rows, site.rank), slots.b, is_here)
        if decisions.plan.dora:
            yield Entry(key + MAGNITUDE, (format.rows,), slots.magnitude, is_here)
    for path in decisions.trained:
        yield Entry(PREFIX + path, decisions.parameters[path].shape, path, decisions.holds(path))


def parameters_by_key(model: nn.Module) -> dict[str, nn.Parameter]:
    """This rank's trainable parameters."""
    compiled, found = compiled_of(model), {}
    for entry in (entry for entry in entries_of(compiled.decisions) if entry.is_here):
        module, attribute = owner_of(compiled.model, entry.path)
        parameter = module._parameters[attribute]
        assert parameter is not None
        found[entry.key] = parameter
    return found
