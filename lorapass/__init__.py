"""lorapass: LoRA fine-tuning as a compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from lorapass.errors import LorapassError
from lorapass.plan import Plan

if TYPE_CHECKING:
    from lorapass.adapters import adapter_state, load_adapter, save_adapter
    from lorapass.inspection import inspect
    from lorapass.stepping import clip_grad_norm_, step
    from lorapass.transforming import load, transform

__all__ = [
    "LorapassError",
    "Plan",
    "adapter_state",
    "clip_grad_norm_",
    "inspect",
    "load",
    "load_adapter",
    "save_adapter",
    "step",
    "transform",
]

# Imported on first use, so that the command line refuses bad input before torch loads.
_MODULE_OF = {
    "adapter_state": "adapters",
    "clip_grad_norm_": "stepping",
    "inspect": "inspection",
    "load": "transforming",
    "load_adapter": "adapters",
    "save_adapter": "adapters",
    "step": "stepping",
    "transform": "transforming",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lorapass' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lorapass.{_MODULE_OF[name]}"), name)
