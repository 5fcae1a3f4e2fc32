"""The `model.safetensors` of a Trainer's checkpoint: the adapter, in the file that it resumes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lorapass.adapters.base_weights import base_samples, carried_tensors
from lorapass.adapters.keys import PREFIX
from lorapass.adapters.state import adapter_state, load_stored
from lorapass.adapters.stored import StoredAdapter
from lorapass.errors import AdapterError
from lorapass.execution.compiled_model import compiled_of
from lorapass.integrations.state_dicts import as_tensor, from_tensor
from lorapass.peft_format.files import AdapterMetadata
from lorapass.runtime.torch_internals import IncompatibleKeys

RESUME_FILE = "model.safetensors"
FORMAT_VERSION = 2
_STATE_KEY = "lorapass.version_and_dropout_steps"
_BASE_KEY = "lorapass.base"
# Beside these, a new model.safetensors would be taken for the model's weights.
_OTHER_WEIGHTS = (
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def resume_state(model: nn.Module) -> dict[str, Tensor]:
    """All that a Trainer needs to resume: the adapter, and the dropout's step count."""
    compiled = compiled_of(model)
    carried = carried_tensors(compiled)
    return {
        **adapter_state(model),
        **{PREFIX + path: tensor for path, tensor in carried.items()},
        _STATE_KEY: torch.tensor([FORMAT_VERSION, compiled.dropout.steps]),
        _BASE_KEY: as_tensor(base_samples(compiled, carried)),
    }


def holds_a_model(folder: Path) -> bool:
    """Whether the folder has weights that a resume file would replace or hide."""
    if any((folder / name).exists() for name in _OTHER_WEIGHTS):
        return True
    try:
        with safetensors.safe_open(folder / RESUME_FILE, "pt") as file:
            return _STATE_KEY not in file.keys()  # noqa: SIM118
    except (OSError, SafetensorError):
        return (folder / RESUME_FILE).exists()


def load_state_dict(
    model: nn.Module, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any
) -> Any:
    """A transformed model's `load_state_dict`, which also takes what `resume_state` gave."""
    if _STATE_KEY not in state_dict:
        return type(model).load_state_dict(model, state_dict, *args, **kwargs)
    compiled, tensors = compiled_of(model), dict(state_dict)
    version, dropout_steps = tensors.pop(_STATE_KEY).tolist()[:2]
    if version > FORMAT_VERSION:
        raise AdapterError(f"the checkpoint has format version {version}: upgrade lorapass")
    record = AdapterMetadata(base=from_tensor(tensors.pop(_BASE_KEY)) if version > 1 else {})
    stacks = [site.parameter for site in compiled.decisions.sites if site.site.experts]
    plan = compiled.decisions.plan
    plan = dataclasses.replace(plan, target_parameters=[*plan.target_parameters, *stacks])
    stored = StoredAdapter(Path("the checkpoint"), plan, tensors, record)
    load_stored(model, stored, is_resuming=True)
    compiled.dropout.steps = dropout_steps
    return IncompatibleKeys([], [])
