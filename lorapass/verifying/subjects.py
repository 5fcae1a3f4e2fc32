"""What a plan is verified on: a checkpoint, a shrunken copy of it, or a model in memory."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from lorapass.api.load import load
from lorapass.api.transform import transform
from lorapass.bind.bitsandbytes import packed_weights
from lorapass.capture.graph_modules.normalize import normalized_copy
from lorapass.capture.transformers_calls import drop_hub_kernels
from lorapass.capture.weightless import call_state
from lorapass.config.plan import Plan
from lorapass.costs.free_memory import format_size, free_memory, stated_memory
from lorapass.decide.pipeline_parallel import INTERLEAVED_STAGES_PER_RANK
from lorapass.distributed.agreement import from_everyone
from lorapass.errors import DataError, ModelError
from lorapass.execution.plain_model import check_model
from lorapass.notices import notice
from lorapass.passes.manager import PassSelector
from lorapass.pretrained import Pretrained, open_pretrained
from lorapass.pretrained.skeleton import build_skeleton
from lorapass.utils.loss_output import loss_in
from lorapass.utils.text import one_line
from lorapass.verifying.packed_reference import file_values
from lorapass.verifying.samples import ragged_batch, randomize_weights, silence_randomness
from lorapass.verifying.shrinking import shrunken_configs

_MOST_SHRUNKEN_PARAMETERS = 400_000_000
# The model under test, and the reference's base, merged weights and copies in bf16.
_BYTES_PER_PARAMETER = 20


@dataclass(frozen=True)
class Subject:
    """The model to verify on, as ways to make it.

    `plain` and `transformed` make a new model at each call. `outline` may have no weights.
    """

    description: str
    outline: nn.Module
    plain: Callable[[], nn.Module]
    transformed: Callable[[Plan, PassSelector | None], nn.Module]
    is_shrunken: bool = False
    is_decoded: bool = False
    tokenizer: Callable[[], Any] = lambda: None


def subject_of(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan,
    shrink: bool | None = None,
    batch: Mapping[str, Any] | None = None,
    device: torch.device | None = None,
) -> Subject:
    """The real model, or a shrunken one if that is asked for or needed. A collective call."""
    if isinstance(model_or_name, str | os.PathLike):
        pretrained = open_pretrained(model_or_name)
        name, outline, has_weights = (
            pretrained.name,
            pretrained.skeleton(),
            pretrained.has_weights(),
        )
        real = _from_checkpoint(pretrained, outline, device)
    else:
        check_model(outline := model_or_name)
        if packed_weights(outline):
            raise ModelError("verify takes a model with bitsandbytes layers only by its folder")
        name, has_weights = type(outline).__name__, not any(p.is_meta for p in outline.parameters())
        real = in_memory(outline, _the_real_model(name, outline), batch, device=device)
    config = getattr(outline, "config", None)
    can_shrink = isinstance(config, transformers.PretrainedConfig)
    if shrink is False and not has_weights:
        raise ModelError(f"model {name!r} has no weights in safetensors: let verify shrink it")
    why = "as asked" if shrink else None if has_weights else "since it has no weights"
    if why is None and shrink is None and can_shrink:
        why = _why_too_large(outline)
    if plan.world_size > 1:
        why = next(filter(None, from_everyone(why)), None)
    if why is None:
        return real
    if not can_shrink:
        raise ModelError(f"{name} has no config of transformers, so it cannot be shrunken")
    if real.is_decoded:
        notice("the shrunken copy is in the plan's format, so the base's own is not verified")
    small = shrunken_model(config, plan, batch, type(outline))
    sizes = f"{parameter_count(small):,} parameters for its {parameter_count(outline):,}"
    return in_memory(small, f"{name}: a shrunken random copy, {why} ({sizes})", batch, True, device)


def _why_too_large(outline: nn.Module) -> str | None:
    needed = _BYTES_PER_PARAMETER * parameter_count(outline)
    free = stated_memory() or free_memory(1)
    if free is None or needed <= free:
        return None
    return f"since the real one needs {format_size(needed)} of memory, of {format_size(free)} free"


def _the_real_model(name: str, model: nn.Module) -> str:
    return f"{name}: the real model ({parameter_count(model):,} parameters)"


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def in_memory(
    model: nn.Module,
    description: str,
    example: Mapping[str, Any] | None = None,
    is_shrunken: bool = False,
    device: torch.device | None = None,
) -> Subject:
    """A subject that makes copies of `model`."""

    def transformed(plan: Plan, passes: PassSelector | None) -> nn.Module:
        return transform(_copy_of(model).to(device), plan, example=example, passes=passes)

    return Subject(description, model, lambda: _copy_of(model), transformed, is_shrunken)


def _copy_of(model: nn.Module) -> nn.Module:
    states = {id(state): state.detach().clone() for state in call_state(model)}
    drop_hub_kernels(duplicate := normalized_copy(model, states))
    return duplicate


def _from_checkpoint(
    pretrained: Pretrained, outline: nn.Module, device: torch.device | None
) -> Subject:
    def plain() -> nn.Module:
        model = pretrained.skeleton()
        weights = pretrained.weights(model)
        weights.files = weights.files.decoded_by(file_values)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in weights.packed_formats:
                values = weights.read(name).contiguous()
            elif name in weights.names or tensor.is_meta:
                values = weights.read(name).to(tensor.dtype, copy=True)
            else:
                continue
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(
                tensor, nn.Parameter(values, False) if is_parameter else values
            )
        return model

    def tokenizer() -> Any:
        try:
            return pretrained.tokenizer()
        except ModelError:
            return None

    return Subject(
        _the_real_model(pretrained.name, outline),
        outline,
        plain,
        lambda plan, passes: load(
            pretrained.repository.pinned_name, plan, device=device, passes=passes
        ),
        is_decoded=pretrained.is_packed,
        tokenizer=tokenizer,
    )


def shrunken_model(
    config: Any, plan: Plan, batch: Mapping[str, Any] | None = None, model_class: Any = None
) -> Any:
    """The smallest random model of that architecture that plain PyTorch can train."""
    per_rank = INTERLEAVED_STAGES_PER_RANK if plan.schedule == "interleaved" else 1
    layers, reasons = max(2, plan.pp * per_rank if plan.pp > 1 else 0), []
    for small in shrunken_configs(config, layers, plan.tp):
        try:
            if isinstance(small, Exception):
                raise small
            model = _random_model(small, model_class, plan)
            inputs = batch or ragged_batch(model, plan)
            with torch.enable_grad():
                loss_in(model(**inputs), inputs).backward()
        except DataError:
            raise
        except Exception as error:  # A size that does not suit fails anywhere in the model's code.
            cause: Any = (
                error.__cause__ if isinstance(error, ModelError) and error.__cause__ else error
            )
            reasons.append(f"{type(cause).__name__}: {one_line(cause)}")
        else:
            # A new one: some keep state from a call.
            return _random_model(small, model_class, plan)
    raise ModelError(f"no shrunken {config.model_type} trains in plain PyTorch: {reasons[0]}")


def _random_model(config: Any, model_class: Any, plan: Plan) -> Any:
    outline = build_skeleton(config, model_class)
    if (count := parameter_count(outline)) > _MOST_SHRUNKEN_PARAMETERS:
        raise ModelError(f"it still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(plan.seed)
        model = (model_class or type(outline))._from_config(outline.config)
    randomize_weights(model, plan.seed)
    silence_randomness(model)
    return model.train()
