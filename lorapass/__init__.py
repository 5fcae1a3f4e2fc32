"""lorapass: LoRA fine-tuning as a compiler."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from lorapass.errors import LorapassError
from lorapass.plan import Plan

if TYPE_CHECKING:
    from lorapass.adapters import adapter_state, load_adapter, save_adapter
    from lorapass.inspection import inspect
    from lorapass.stepping import clip_grad_norm_, evaluate, step
    from lorapass.transforming import load, transform

__all__ = [
    "LorapassError",
    "Plan",
    "adapter_state",
    "clip_grad_norm_",
    "evaluate",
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
    "evaluate": "stepping",
    "inspect": "inspection",
    "load": "transforming",
    "load_adapter": "adapters",
    "save_adapter": "adapters",
    "step": "stepping",
    "transform": "transforming",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "merge"):
        return functools.partial(_refuse, name)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lorapass' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lorapass.{_MODULE_OF[name]}"), name)


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise LorapassError(f"lorapass.{name} is not implemented in this version of lorapass")
