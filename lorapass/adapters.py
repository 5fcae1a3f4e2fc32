"""Read, save and load a transformed model's adapter, under PEFT's names."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.adapter_files import WEIGHTS_FILE, read_config, read_tensors, write_adapter
from lorapass.compiler.bind import adapter_parameters
from lorapass.compiler.forward import compiled_of
from lorapass.compiler.targets import matches
from lorapass.errors import AdapterError
from lorapass.plan import Plan

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# PEFT adds a copy of the frozen head to an adapter that targets it.
_BASE_COPY = re.compile(r".*\.base_layer\.(weight|bias)")


def adapter_state(model: nn.Module, grads: bool = False) -> dict[str, Tensor]:
    """Copies of the adapter's tensors, or of their gradients (zeros where there is none)."""
    parameters = parameters_by_key(model)
    if not grads:
        return {key: parameter.detach().clone() for key, parameter in parameters.items()}
    return {
        key: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for key, parameter in parameters.items()
    }


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapter in PEFT's format. On failure, an earlier one in `folder` stays whole."""
    tensors = {key: tensor.cpu() for key, tensor in adapter_state(model).items()}
    _check_finite(tensors, "the adapter was not saved")
    write_adapter(Path(folder), _peft_config(model), tensors)


def load_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replace the adapter's values by those in `folder`. A mismatch changes nothing."""
    folder, plan = Path(folder), compiled_of(model).decisions.plan
    config, stored = read_config(folder), _adapter_tensors(Path(folder))
    parameters = parameters_by_key(model)
    for key in [*parameters, *stored]:
        ours, theirs = _shape_text(parameters.get(key)), _shape_text(stored.get(key))
        if ours != theirs:
            raise AdapterError(
                f"{folder} does not fit this model and plan: {key} is {theirs} in the file "
                f"and {ours} in the model"
            )
    if not math.isclose(config["lora_alpha"] / config["r"], plan.scale):
        raise AdapterError(
            f"{folder} has r={config['r']} and lora_alpha={config['lora_alpha']}, but the plan "
            f"has rank={plan.rank} and alpha={plan.alpha}"
        )
    _check_finite(stored, f"{folder} was not loaded")
    with torch.no_grad():
        for key, parameter in parameters.items():
            parameter.copy_(stored[key])


def plan_for_adapter(folder: str | os.PathLike[str], base: Plan) -> Plan:
    """`base` with the rank, alpha and targets of the adapter in `folder`."""
    folder = Path(folder)
    config = read_config(folder)
    # The tensors say which layers have adapters, however the config selected them.
    found = (_KEY.fullmatch(key) for key in _adapter_tensors(folder))
    names = sorted({match[1] for match in found if match})
    if not names:
        raise AdapterError(f"{folder / WEIGHTS_FILE} holds no LoRA tensor")
    return dataclasses.replace(base, rank=config["r"], alpha=config["lora_alpha"], targets=names)


def _adapter_tensors(folder: Path) -> dict[str, Tensor]:
    return {k: v for k, v in read_tensors(folder).items() if not _BASE_COPY.fullmatch(k)}


def parameters_by_key(model: nn.Module) -> dict[str, nn.Parameter]:
    """This rank's trainable parameters, under PEFT's keys."""
    compiled = compiled_of(model)
    return {
        f"base_model.model.{site.name}.lora_{half}.weight": parameter
        for site in compiled.decisions.sites
        if site.rank
        for half, parameter in zip("AB", adapter_parameters(compiled.model, site), strict=True)
    }


def _peft_config(model: nn.Module) -> dict[str, Any]:
    compiled = compiled_of(model)
    model, plan = compiled.model, compiled.decisions.plan
    adapted = [site for site in compiled.decisions.sites if site.rank]
    return {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "r": plan.rank,
        "lora_alpha": plan.alpha,
        "lora_dropout": plan.dropout,
        "target_modules": _target_modules(model, [site.name for site in adapted]),
        "fan_in_fan_out": all(site.site.transposed for site in adapted),
        "bias": "none",
        "inference_mode": True,
    }


def _task_type(model: Any) -> str | None:
    if not hasattr(model, "can_generate") or not model.can_generate():
        return None
    if model.main_input_name != "input_ids":
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _target_modules(model: nn.Module, adapted: list[str]) -> list[str] | str:
    """The shortest spelling under which PEFT adapts these modules and no others."""
    others = {name for name, _ in model.named_modules()} - set(adapted)
    for names in (sorted({name.rpartition(".")[2] for name in adapted}), adapted):
        if not any(matches(names, other) for other in others):
            return names
    return "|".join(map(re.escape, adapted))


def _shape_text(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(list(tensor.shape))


def _check_finite(tensors: dict[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise AdapterError(f"{key} holds NaN or infinity: {consequence}")
