"""Warn, before any weight is loaded, if a run will not fit its memory."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from lorapass.capture.dynamo import first_line
from lorapass.costs.devices import Hardware
from lorapass.costs.estimate import microbatch_rows
from lorapass.costs.room import format_size, free_memory, ranks_on_this_host, stated_memory
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.planning import as_advice, breakdown, remedies
from lorapass.pretrained import Pretrained
from lorapass.pretrained.packed import quantization_of
from lorapass.study import Study
from lorapass.training.inputs import Inputs

# Memory is the same on any of them.
_ANY_GPU = Hardware(gpu="h100")
_ROOM_FOR_THE_REST = 2**30


def warn_unless_it_fits(inputs: Inputs, batch_size: int, plan: Plan, device: torch.device) -> None:
    """For a batch that has the longest row. Hosts are taken to be alike."""
    examples = inputs.examples
    batch_shape = min(batch_size, len(examples)), int(np.diff(examples.bounds).max())
    stated = stated_memory()
    try:
        _check(Pretrained(inputs.repository), plan, batch_shape, device, stated)
    except (ModelError, PlanError):
        return  # Loading refuses the same, on every rank.
    except Exception as error:
        notice(f"there is no estimate of whether this run fits in memory: {first_line(error)}")


def _check(
    pretrained: Pretrained,
    plan: Plan,
    batch_shape: tuple[int, int],
    device: torch.device,
    stated: int | None,
) -> None:
    """An estimate takes a short trace, so a run with plenty of room is spared it."""
    on_gpu = device.type == "cuda"
    ranks = ranks_on_this_host(plan.world_size)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory(ranks)
    memory = min((size for size in (free, stated) if size is not None), default=None)
    model = pretrained.skeleton()
    if memory is None or _far_more_than_it_needs(model, plan, batch_shape) <= memory:
        return
    study = Study(
        model,
        dataclasses.replace(plan, **quantization_of(pretrained.config) or {}),
        hardware=_ANY_GPU if on_gpu else None,
    )
    rank = study.estimate(study.plan, batch_shape, memory).fullest
    if rank.peak_bytes > memory:
        rows, tokens = batch_shape
        notice(
            f"this run will probably not fit in memory: {rows} x {tokens} tokens need about "
            f"{breakdown(rank)}, and each rank has {format_size(memory)}. "
            + as_advice(remedies(study, batch_shape, memory))
        )


def _far_more_than_it_needs(model: Any, plan: Plan, batch_shape: tuple[int, int]) -> float:
    """As if all were in fp32 on one rank, and each linear's input and result were kept 3 times."""
    rows, tokens = batch_shape
    in_flight = rows if plan.pp > 1 else microbatch_rows(rows, plan, 0)[0]
    shapes = [parameter.shape for parameter in model.parameters()]
    weights = sum(map(math.prod, shapes)) * (4 if plan.train_modules else 1)
    features = sum(math.prod(s[:-2]) * sum(s[-2:]) for s in shapes if len(s) > 1)
    adapters = 8 * features * max([plan.rank, *plan.rank_pattern.values()])
    config = model.config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
    heads = math.prod(count if isinstance(count, int) else 64 for count in counts)
    activations = in_flight * tokens * 3 * (features + heads * tokens)
    return 4 * (weights + adapters + activations) + _ROOM_FOR_THE_REST
