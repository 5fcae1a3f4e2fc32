"""What transformers' `Trainer`, and TRL's on top of it, ask of a model."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from lorapass.adapter_keys import assign, own_entries
from lorapass.adapters import adapter_state, save_adapter
from lorapass.compiler.forward import compiled_of
from lorapass.errors import AdapterError, PlanError
from lorapass.plan import Plan

# Unless the model is PEFT's own class, a Trainer resumes from this file alone.
RESUME_FILE = "model.safetensors"
FORMAT_VERSION = 1
_STATE_KEY = "lorapass.version_and_dropout_steps"
_CHECKPOINT = re.compile(r"checkpoint-\d+$")


def trainer_attributes(model: nn.Module, plan: Plan) -> dict[str, Any]:
    """Attributes for the instance. Partial functions, unlike closures, follow a copy of it."""
    attributes: dict[str, Any] = {"load_state_dict": functools.partial(_load_state_dict, model)}
    if hasattr(model, "save_pretrained"):
        attributes["save_pretrained"] = functools.partial(_save_pretrained, model)
    if plan.world_size > 1 or plan.microbatches > 1:
        # A Trainer tests this first of all, before it could wrap the model and overwrite shards.
        attributes["is_quantized"] = _Refusal(plan)
    return attributes


class _Refusal:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __bool__(self) -> bool:
        plan = self._plan
        if plan.world_size == 1:
            raise PlanError(
                f"a Trainer cannot drive microbatches={plan.microbatches}: leave it at 1 and set "
                "gradient_accumulation_steps"
            )
        raise PlanError(
            f"a Trainer cannot drive tp={plan.tp}, pp={plan.pp} and dp={plan.dp}, since it gives "
            "each rank another batch: use `lorapass train`, or lorapass.step in a loop of your own"
        )


def _save_pretrained(model: nn.Module, save_directory: str | os.PathLike[str], **_: Any) -> None:
    save_adapter(model, save_directory)
    if _CHECKPOINT.search(Path(save_directory).name):
        counters = torch.tensor([FORMAT_VERSION, compiled_of(model).dropout_steps])
        state = {**adapter_state(model), _STATE_KEY: counters}
        safetensors.torch.save_file(state, Path(save_directory, RESUME_FILE), {"format": "pt"})


def _load_state_dict(
    model: nn.Module, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any
) -> Any:
    if _STATE_KEY not in state_dict:
        return type(model).load_state_dict(model, state_dict, *args, **kwargs)
    version, dropout_steps = state_dict[_STATE_KEY].tolist()[:2]
    if version > FORMAT_VERSION:
        raise AdapterError(f"the checkpoint has format version {version}: upgrade lorapass")
    entries = {entry.key: entry for entry in own_entries(model)}
    for key in sorted((entries.keys() | state_dict.keys()) - {_STATE_KEY}):
        theirs, ours = (list(d[key].shape) if key in d else "absent" for d in (state_dict, entries))
        if theirs != ours:
            is_new = theirs == "absent" and entries[key].order
            hint = ": keep_experts=True leaves the experts without adapters" if is_new else ""
            raise AdapterError(f"{key} is {theirs} in the checkpoint and {ours} in the model{hint}")
    assign(model, state_dict)
    compiled_of(model).dropout_steps = dropout_steps
    return _IncompatibleKeys([], [])
