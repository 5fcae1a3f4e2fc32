"""Take over a loaded model whose linears are bitsandbytes' `Linear4bit`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lorapass.capture.weightless import stub_like
from lorapass.errors import ModelError
from lorapass.runtime.quant.bitsandbytes import Packed, packed_weight

# With these, transformers would refuse to train or move the model.
_MARKS = ("is_quantized", "is_loaded_in_4bit", "hf_quantizer", "quantization_method")


def is_linear_4bit(module: nn.Module) -> bool:
    return any(
        (cls.__module__.partition(".")[0], cls.__name__) == ("bitsandbytes", "Linear4bit")
        for cls in type(module).__mro__
    )


def packed_weights(model: nn.Module) -> dict[str, Packed]:
    """The bytes and format of each `Linear4bit` weight, by its path."""
    found = {}
    for path, module in _layers(model):
        state = getattr(module.weight, "quant_state", None)
        if state is None:
            raise ModelError(f"{path} is not quantized yet: move the model to its device first")
        if getattr(state, "packing_format_for_cpu", False):
            raise ModelError(
                f"bitsandbytes has repacked {path} for inference: load the model again"
            )
        try:
            found[f"{path}.weight"] = packed_weight(module.weight.data, state.as_dict())
        except ValueError as error:
            raise ModelError(f"the 4-bit weight of {path} cannot be used: it has {error}") from None
    return found


def make_plain(model: nn.Module) -> None:
    """Turn each `Linear4bit` into an `nn.Linear` with a stub for its weight."""
    layers = [module for _, module in _layers(model)]
    packed = {id(module.weight) for module in layers}
    floats = (p.dtype for p in model.parameters() if id(p) not in packed and p.is_floating_point())
    dtype = next(floats, torch.float32)
    for module in layers:
        module.__class__ = nn.Linear
        shape = torch.empty(module.out_features, module.in_features, device="meta")
        module.weight = nn.Parameter(stub_like(shape, dtype), requires_grad=False)
        vars(module).pop("quant_state", None)
    for mark in _MARKS if layers else ():
        vars(model).pop(mark, None)


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in model.named_modules() if is_linear_4bit(module))
