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
from lorapass.distributed.agreement import failing_together
from lorapass.errors import AdapterError
from lorapass.plan import Plan
from lorapass.runtime.parallel.collectives import sum_together

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# PEFT adds a copy of the frozen head to an adapter that targets it.
_BASE_COPY = re.compile(r".*\.base_layer\.(weight|bias)")


def adapter_state(model: nn.Module, grads: bool = False) -> dict[str, Tensor]:
    """Copies of the adapter's tensors, or of their gradients (zeros where there is none).

    Under a pipeline every rank must call it, and each gets every stage's.
    """
    compiled, own = compiled_of(model), parameters_by_key(model)
    state = {}
    for key, shape in _shapes_by_key(model).items():
        tensor: Tensor | None = own.get(key)
        tensor = tensor.grad if grads and tensor is not None else tensor
        if tensor is None:
            state[key] = torch.zeros(shape, dtype=torch.float32, device=compiled.device)
        else:
            state[key] = tensor.detach().clone()
    if compiled.mesh.pp is not None:
        sums = sum_together(compiled.mesh.pp, list(state.values()))
        state = {key: tensor.clone() for key, tensor in zip(state, sums, strict=True)}
    return state


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapter in PEFT's format. On failure, an earlier one in `folder` stays whole.

    Every rank must call it. Rank 0 writes, and none returns before it has.
    """
    compiled = compiled_of(model)
    tensors = {key: tensor.cpu() for key, tensor in adapter_state(model).items()}
    with failing_together(compiled.decisions.plan.world_size > 1):
        _check_finite(tensors, "the adapter was not saved")
        if not any(compiled.decisions.place):
            write_adapter(Path(folder), _peft_config(model), tensors)


def load_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replace the adapter's values by those in `folder`. A mismatch changes nothing."""
    with failing_together(compiled_of(model).decisions.plan.world_size > 1):
        stored = _fitting_tensors(model, Path(folder))
    with torch.no_grad():
        for key, parameter in parameters_by_key(model).items():
            parameter.copy_(stored[key])


def _fitting_tensors(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    plan, shapes = compiled_of(model).decisions.plan, _shapes_by_key(model)
    config, stored = read_config(folder), _adapter_tensors(folder)
    for key in [*shapes, *stored]:
        ours = shapes.get(key, "absent")
        theirs = list(stored[key].shape) if key in stored else "absent"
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
    return stored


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
        _key(site.name, half): parameter
        for site in compiled.decisions.sites
        if site.rank and compiled.decisions.holds(site.shared_as)
        for half, parameter in zip("AB", adapter_parameters(compiled.model, site), strict=True)
    }


def _shapes_by_key(model: nn.Module) -> dict[str, list[int]]:
    shapes = {}
    for site in (site for site in compiled_of(model).decisions.sites if site.rank):
        format = site.site.whole_format
        shapes[_key(site.name, "A")] = [site.rank, format.cols]
        shapes[_key(site.name, "B")] = [format.rows, site.rank]
    return shapes


def _key(module: str, half: str) -> str:
    return f"base_model.model.{module}.lora_{half}.weight"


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


def _check_finite(tensors: dict[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise AdapterError(f"{key} holds NaN or infinity: {consequence}")
