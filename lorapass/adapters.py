"""Read, save and load a transformed model's adapter, under PEFT's names."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.adapter_files import KEEP_EXPERTS, write_adapter
from lorapass.adapter_keys import PREFIX, assign, entries_of, own_entries, parameters_by_key
from lorapass.compiler.bind import owner_of
from lorapass.compiler.decisions import SiteDecision
from lorapass.compiler.forward import CompiledModel, compiled_of
from lorapass.compiler.layers import Slots
from lorapass.compiler.linears import is_linear_by_class
from lorapass.compiler.targets import matches
from lorapass.distributed.agreement import failing_together, from_everyone
from lorapass.errors import PlanError
from lorapass.frozen import replace_frozen, resized_paths, whole_frozen
from lorapass.partial_adapters import adapt_routers, with_experts, with_routers
from lorapass.plan import QUANTIZATION, Patterns
from lorapass.runtime.parallel.collectives import sum_together
from lorapass.stored_adapter import StoredAdapter, check_finite


def adapter_state(model: nn.Module, grads: bool = False) -> dict[str, Tensor]:
    """Copies of the adapter's tensors, or of their gradients (zeros where there is none).

    Under a pipeline every rank must call it, and each gets every stage's.
    """
    compiled, own = compiled_of(model), parameters_by_key(model)
    state = {}
    for entry in entries_of(compiled.decisions):
        key, shape = entry.key, entry.shape
        tensor: Tensor | None = own.get(key)
        tensor = tensor.grad if grads and tensor is not None else tensor
        if tensor is None:
            state[key] = torch.zeros(shape, dtype=torch.float32, device=compiled.device)
        else:
            state[key] = entry.as_stored(tensor.detach().clone())
    if compiled.mesh.pp is not None:
        sums = sum_together(compiled.mesh.pp, list(state.values()))
        state = {key: tensor.clone() for key, tensor in zip(state, sums, strict=True)}
    return state


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapter in PEFT's format. On failure, an earlier one in `folder` stays whole.

    Every rank must call it. Rank 0 writes, and none returns before it has.
    """
    compiled = compiled_of(model)
    tensors = {
        key: tensor.cpu()
        for key, tensor in (adapter_state(model) | _resized_tensors(compiled)).items()
    }
    with failing_together(compiled.decisions.plan.world_size > 1):
        check_finite(tensors, "the adapter was not saved")
        if not any(compiled.decisions.place):
            plan = compiled.decisions.plan
            base = {name: getattr(plan, name) for name in (*QUANTIZATION, KEEP_EXPERTS)}
            write_adapter(Path(folder), _peft_config(model), tensors, base)


def load_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replace the adapter's values by those in `folder`. A mismatch changes nothing."""
    load_stored(model, Path(folder))


def load_stored(model: nn.Module, source: Path | StoredAdapter) -> None:
    """From a folder, or from what has been read of one. If a rank cannot read it, all fail."""
    compiled = compiled_of(model)
    with failing_together(compiled.decisions.plan.world_size > 1):
        stacks = [site.parameter for site in compiled.decisions.sites if site.site.experts]
        stored = StoredAdapter.read(source) if isinstance(source, Path) else source
        stored = with_experts(stored.naming(stacks), compiled.decisions)
        decisions = with_routers(compiled.decisions, stored.tensors)
        stored.check(decisions)
    adapt_routers(compiled, decisions)
    assign(model, stored.tensors)
    with torch.no_grad():
        for path, values in stored.frozen_tensors(compiled.decisions).items():
            replace_frozen(compiled, path, values)


def _resized_tensors(compiled: CompiledModel) -> dict[str, Tensor]:
    """As PEFT does, an adapter carries the frozen embedding and head that have added tokens."""
    paths, decisions = resized_paths(compiled), compiled.decisions
    if decisions.plan.world_size > 1:
        paths = from_everyone(paths)[0]
    adapted, tensors = {site.parameter for site in decisions.sites if site.rank}, {}
    for path in paths:
        module, _, name = path.rpartition(".")
        key = f"{module}.base_layer.{name}" if f"{module}.weight" in adapted else path
        dtype, values = decisions.parameters[path].dtype, whole_frozen(compiled, path)
        tensors[PREFIX + key] = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return tensors


def parameter_groups(model: nn.Module, lr: float, loraplus_ratio: float) -> list[dict[str, Any]]:
    """For a torch optimizer, LoRA+: each `B` learns `loraplus_ratio` times faster than the rest."""
    if not 0 < loraplus_ratio < float("inf"):
        raise PlanError(f"loraplus_ratio={loraplus_ratio!r} is invalid: it must be above 0")
    own, decisions = parameters_by_key(model), compiled_of(model).decisions
    paths = {Slots.of(site.parameter).b for site in decisions.sites}
    faster = [own[entry.key] for entry in own_entries(model) if entry.path in paths]
    known = set(map(id, faster))
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in known]
    return [{"params": others, "lr": lr}, {"params": faster, "lr": lr * loraplus_ratio}]


def _peft_config(model: nn.Module) -> dict[str, Any]:
    compiled = compiled_of(model)
    model, plan = compiled.model, compiled.decisions.plan
    sites = compiled.decisions.sites
    parameters = [site.parameter for site in sites if site.rank and _is_bare(model, site)]
    adapted = [site for site in sites if site.rank and site.parameter not in parameters]
    names = [site.name for site in adapted]
    name_in_peft = {
        site.name: site.parameter if site.parameter in parameters else site.name
        for site in sites
        if site.rank
    }
    # PEFT would take a bare `down_proj` for the experts' too.
    is_sparse = any(site.site.experts or site.is_router for site in sites)
    return {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "r": plan.rank,
        "lora_alpha": plan.alpha,
        # PEFT refuses dropout beside target_parameters.
        "lora_dropout": 0.0 if parameters else plan.dropout,
        "target_modules": names if is_sparse else _target_modules(model, names),
        **({"target_parameters": parameters} if parameters else {}),
        "fan_in_fan_out": not parameters and all(site.site.transposed for site in adapted),
        "use_rslora": plan.rslora,
        "use_dora": plan.dora,
        "rank_pattern": _patterns(plan.rank_pattern, plan.rank, plan.rank_of, name_in_peft),
        "alpha_pattern": _patterns(plan.alpha_pattern, plan.alpha, plan.alpha_of, name_in_peft),
        "modules_to_save": list(plan.train_modules) or None,
        "bias": "none",
        "inference_mode": True,
    }


def _patterns(
    patterns: Mapping[str, Any],
    default: float,
    value_of: Callable[[str], float],
    name_in_peft: Mapping[str, str],
) -> dict[str, Any]:
    """With an entry in front for each site that PEFT would give another value by its own name."""
    pinned = {
        re.escape(theirs): value_of(ours)
        for ours, theirs in name_in_peft.items()
        if Patterns(patterns).value_for(theirs, default) != value_of(ours)
    }
    return pinned | dict(patterns) | pinned


def _is_bare(model: nn.Module, site: SiteDecision) -> bool:
    """Whether PEFT reaches it as a parameter, and not as a module."""
    is_own_class = not is_linear_by_class(owner_of(model, site.parameter)[0])
    return bool(site.site.experts) or (site.is_router and is_own_class and not site.site.transposed)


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
