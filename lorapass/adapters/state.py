"""Read and load a transformed model's adapter, under PEFT's names."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.adapters.base_weights import replace_frozen
from lorapass.adapters.keys import assign, entries_of, own_entries, parameters_by_key
from lorapass.adapters.partial import adapt_left_out, with_experts, with_left_out
from lorapass.adapters.stored import StoredAdapter
from lorapass.bind.origin import origin_of, plain_tensors
from lorapass.bind.weight_property import Slots
from lorapass.distributed.agreement import failing_together
from lorapass.errors import PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of
from lorapass.runtime.ops.collectives import sum_together


def adapter_state(model: nn.Module, grads: bool = False) -> dict[str, Tensor]:
    """Copies of a model's whole adapter tensors, under PEFT's keys.

    Under a pipeline every rank must call it, and each gets every stage's.

    Args:
        model: A transformed model.
        grads: Give the gradients instead, with zeros where there is none.

    Example:
        >>> lorapass.step(model, batch)
        >>> gradients = lorapass.adapter_state(model, grads=True)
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


def load_adapter(
    model: nn.Module, folder: str | os.PathLike[str], *, allow_other_base: bool = False
) -> None:
    """Replace a model's adapter values by stored ones. A mismatch changes nothing.

    Args:
        model: A transformed model, whose plan has the adapter's shape. Every rank must call it.
        folder: An adapter in PEFT's format, from lorapass or from PEFT.
        allow_other_base: Accept an adapter that was trained on other weights.

    Example:
        >>> model = lorapass.load(name, lorapass.Plan.from_peft("adapter"))
        >>> lorapass.load_adapter(model, "adapter")
    """
    plan = compiled_of(model).decisions.plan
    with failing_together(plan.world_size > 1):
        stored = StoredAdapter.read(Path(folder), allow_other_base)
        stored.check_codes(plan.quant)
    load_stored(model, stored)


def load_stored(model: nn.Module, stored: StoredAdapter, is_resuming: bool = False) -> None:
    """Load an adapter on all ranks, or on none. One that resumes a run must have every tensor."""
    compiled = compiled_of(model)
    with failing_together(compiled.decisions.plan.world_size > 1):
        stacks = [site.parameter for site in compiled.decisions.sites if site.site.experts]
        stored = stored.for_model(compiled.model).with_target_parameters(stacks)
        stored = stored if is_resuming else with_experts(stored, compiled.decisions)
        decisions = with_left_out(compiled.decisions, stored.tensors)
        stored.check(compiled.model, decisions)
        _check_base(compiled, stored)
    adapt_left_out(compiled, decisions)
    replace_frozen(compiled, stored.frozen_tensors(compiled.model, decisions))
    assign(model, stored.tensors)


def _check_base(compiled: CompiledModel, stored: StoredAdapter) -> None:
    origin, held = origin_of(compiled.model), plain_tensors(compiled.model, compiled.decisions)
    for path, text in origin.samples.items():
        # The sample of a tensor that has since been written says nothing.
        if stored.differs(path, text) and not (
            path in held and origin.has_changed(path, held[path])
        ):
            stored.refuse_base(f"its {path} had other values")


def parameter_groups(model: nn.Module, lr: float, loraplus_ratio: float) -> list[dict[str, Any]]:
    """Parameter groups for LoRA+: first all others, and then the `B` matrices.

    Args:
        model: A transformed model.
        lr: The learning rate of every trainable parameter but the `B` matrices.
        loraplus_ratio: How many times faster the `B` matrices learn.

    Example:
        >>> optimizer = torch.optim.AdamW(lorapass.parameter_groups(model, 2e-4, 16))
    """
    if not 0 < loraplus_ratio < float("inf"):
        raise PlanError(f"loraplus_ratio={loraplus_ratio!r} is invalid: it must be above 0")
    own, decisions = parameters_by_key(model), compiled_of(model).decisions
    paths = {Slots.of(site.parameter).b for site in decisions.sites}
    faster = [own[entry.key] for entry in own_entries(model) if entry.path in paths]
    known = set(map(id, faster))
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in known]
    return [{"params": others, "lr": lr}, {"params": faster, "lr": lr * loraplus_ratio}]
