"""What a plan is verified on: a checkpoint, a shrunken copy of it, or a model in memory."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lorapass.compiler.staging import INTERLEAVED_STAGES_PER_RANK
from lorapass.errors import ModelError
from lorapass.loading import load
from lorapass.plan import Plan
from lorapass.pretrained import Pretrained
from lorapass.pretrained.messages import one_line
from lorapass.pretrained.skeleton import build_skeleton
from lorapass.runtime.quantization import dequantize
from lorapass.stepping import loss_in
from lorapass.transforming import transform
from lorapass.verifying.samples import ragged_batch, randomize_weights, silence_randomness
from lorapass.verifying.shrinking import shrunken_configs

_MOST_SHRUNKEN_PARAMETERS = 400_000_000


@dataclass(frozen=True)
class Subject:
    """`plain` and `transformed` make a new model at each call. `outline` may have no weights."""

    description: str
    outline: nn.Module
    plain: Callable[[], nn.Module]
    transformed: Callable[[Plan], nn.Module]
    is_shrunken: bool = False
    is_decoded: bool = False


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def in_memory(
    model: nn.Module,
    description: str,
    example: Mapping[str, Any] | None = None,
    is_shrunken: bool = False,
) -> Subject:
    def transformed(plan: Plan) -> nn.Module:
        return transform(copy.deepcopy(model), plan, example=example)

    return Subject(description, model, lambda: copy.deepcopy(model), transformed, is_shrunken)


def from_checkpoint(pretrained: Pretrained, outline: nn.Module) -> Subject:
    def plain() -> nn.Module:
        model = pretrained.skeleton()
        weights = pretrained.weights(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in weights.packed_formats:
                packed = weights.read_packed(name)
                values = dequantize(packed.stored, packed.format)
            elif name in weights.names or tensor.is_meta:
                values = weights.read(name).to(tensor.dtype, copy=True)
            else:
                continue
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(values, False) if is_parameter else values)
        return model

    count = parameter_count(outline)
    return Subject(
        f"{pretrained.name}: the real model, {count:,} parameters",
        outline,
        plain,
        lambda plan: load(pretrained.name, plan),
        is_decoded=bool(getattr(pretrained.config, "quantization_config", None)),
    )


def shrunken_model(config: Any, plan: Plan, batch: Mapping[str, Any] | None = None) -> Any:
    """The smallest random model of that architecture that plain PyTorch can train."""
    per_rank = INTERLEAVED_STAGES_PER_RANK if plan.schedule == "interleaved" else 1
    layers, reasons = max(2, plan.pp * per_rank if plan.pp > 1 else 0), []
    for small in shrunken_configs(config, layers, plan.tp):
        try:
            if isinstance(small, Exception):
                raise small
            model = _random_model(small, plan.seed)
            inputs = batch or ragged_batch(model, plan)
            loss_in(model(**inputs), inputs).backward()
        except Exception as error:  # A size that does not suit fails anywhere in the model's code.
            cause = error.__cause__ if isinstance(error, ModelError) and error.__cause__ else error
            reasons.append(f"{type(cause).__name__}: {one_line(cause)}")
        else:
            model.zero_grad()
            return model
    raise ModelError(f"no shrunken {config.model_type} trains in plain PyTorch: {reasons[0]}")


def _random_model(config: Any, seed: int) -> Any:
    outline = build_skeleton(config)
    if (count := parameter_count(outline)) > _MOST_SHRUNKEN_PARAMETERS:
        raise ModelError(f"it still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = type(outline)._from_config(outline.config)
    randomize_weights(model, seed)
    silence_randomness(model)
    return model.train()
