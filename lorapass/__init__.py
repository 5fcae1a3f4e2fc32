"""lorapass: LoRA fine-tuning as a compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from lorapass.errors import LorapassError
from lorapass.plan import Plan

if TYPE_CHECKING:
    from lorapass.adapter_saving import save_adapter
    from lorapass.adapters import adapter_state, load_adapter, parameter_groups
    from lorapass.costs.devices import Hardware
    from lorapass.inspection import inspect
    from lorapass.loading import load
    from lorapass.merging import merge
    from lorapass.planning import find_plan, settings_that_fit
    from lorapass.stepping import clip_grad_norm_, evaluate, step
    from lorapass.transforming import backend, transform
    from lorapass.verifying import verify

__all__ = [
    "Hardware",
    "LorapassError",
    "Plan",
    "adapter_state",
    "backend",
    "clip_grad_norm_",
    "evaluate",
    "find_plan",
    "inspect",
    "load",
    "load_adapter",
    "merge",
    "parameter_groups",
    "save_adapter",
    "settings_that_fit",
    "step",
    "transform",
    "verify",
]

# Imported on first use, so that the command line refuses bad input before torch loads.
_MODULE_OF = {
    **dict.fromkeys(("adapter_state", "load_adapter", "parameter_groups"), "adapters"),
    **dict.fromkeys(("clip_grad_norm_", "evaluate", "step"), "stepping"),
    **dict.fromkeys(("backend", "transform"), "transforming"),
    **dict.fromkeys(("find_plan", "settings_that_fit"), "planning"),
    "Hardware": "costs.devices",
    "inspect": "inspection",
    "load": "loading",
    "merge": "merging",
    "save_adapter": "adapter_saving",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lorapass' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lorapass.{_MODULE_OF[name]}"), name)
