"""Merge a transformed model in memory."""

import functools

import torch
from torch import nn

from lorapass.adapters import adapter_state
from lorapass.compiler.bind import owner_of
from lorapass.compiler.forward import compiled_of
from lorapass.frozen import whole_frozen
from lorapass.merging.weights import describe_merged, merged_parameters
from lorapass.runtime.buffers import release_idle_pages
from lorapass.runtime.formats import HALF_DTYPES
from lorapass.transforming import plain_twin


def merge(model: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A new, plain model: the adapter added to the dequantized base. `model` stays as it is.

    Half precision can round a small adapter away. Every rank must call it, and gets all of it.
    """
    compiled = compiled_of(model)
    release_idle_pages()
    merged, base = plain_twin(compiled.model), functools.partial(whole_frozen, compiled)
    groups = []
    with torch.no_grad():
        for paths, values in merged_parameters(compiled.decisions, adapter_state(model), base):
            kind = dtype if values.is_floating_point() else values.dtype
            values = values.to(kind, copy=True, memory_format=torch.contiguous_format)
            parameter = nn.Parameter(values, requires_grad=values.is_floating_point())
            groups.append(paths)
            for path in paths:
                module, attribute = owner_of(merged, path)
                module._parameters[attribute] = parameter
    for path, buffer in list(merged.named_buffers(remove_duplicate=False)):
        values = compiled.model.get_buffer(path)
        is_half = buffer.dtype in HALF_DTYPES
        setattr(*owner_of(merged, path), values.to(dtype if is_half else values.dtype, copy=True))
    describe_merged(merged, groups, dtype)
    return merged
