"""lorapass: LoRA fine-tuning as a compiler."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from lorapass.config.plan import Plan
from lorapass.errors import LorapassError
from lorapass.utils.collector import without_garbage_collection

if TYPE_CHECKING:
    from lorapass.adapters.reference import reference
    from lorapass.adapters.saving import save_adapter
    from lorapass.adapters.state import adapter_state, load_adapter, parameter_groups
    from lorapass.analysis.find_plan import find_plan
    from lorapass.analysis.inspect import inspect
    from lorapass.analysis.remedies import settings_that_fit
    from lorapass.api.load import load
    from lorapass.api.logprobs import logprobs
    from lorapass.api.step import clip_grad_norm_, evaluate, step
    from lorapass.api.transform import backend, transform
    from lorapass.costs.hardware import Hardware
    from lorapass.merging.model import merge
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
    "logprobs",
    "merge",
    "parameter_groups",
    "reference",
    "save_adapter",
    "settings_that_fit",
    "step",
    "transform",
    "verify",
]

# Imported on first use, so that the command line refuses bad input before torch loads.
_MODULE_OF = {
    **dict.fromkeys(("adapter_state", "load_adapter", "parameter_groups"), "adapters.state"),
    **dict.fromkeys(("clip_grad_norm_", "evaluate", "step"), "api.step"),
    **dict.fromkeys(("backend", "transform"), "api.transform"),
    "find_plan": "analysis.find_plan",
    "settings_that_fit": "analysis.remedies",
    "Hardware": "costs.hardware",
    "inspect": "analysis.inspect",
    "load": "api.load",
    "logprobs": "api.logprobs",
    "merge": "merging.model",
    "reference": "adapters.reference",
    "save_adapter": "adapters.saving",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name in ("objectives", "passes"):
        return importlib.import_module(f"lorapass.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lorapass' has no attribute {name!r}")
    module = f"lorapass.{_MODULE_OF[name]}"
    if module not in sys.modules:
        with without_garbage_collection():
            importlib.import_module(module)
    return getattr(importlib.import_module(module), name)
