"""`inspect`: run the compiler on a weightless twin, and compute nothing."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lorapass.analysis.evaluator import DEFAULT_BATCH_SHAPE, PlanEvaluator, checked_shape
from lorapass.analysis.report import Report
from lorapass.config.plan import Plan
from lorapass.costs.estimate import microbatch_rows
from lorapass.costs.free_memory import parse_size
from lorapass.costs.hardware import Hardware
from lorapass.execution.describe import describe_kernel
from lorapass.passes.padding.skip_dead_tokens import PADDING_ON_A_GPU

# A model with no more layers than this is quick enough to trace whole.
_FEW_LAYERS = 6


def inspect(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    example: Mapping[str, Any] | None = None,
    batch_shape: tuple[int, int] = DEFAULT_BATCH_SHAPE,
    hardware: Hardware | None = None,
    memory: int | str | None = None,
    every_layer: bool = False,
) -> Report:
    """What `plan` does to a model, and what a step costs. It changes nothing and needs no weights.

    For a transformed model, `plan` defaults to the one that it was transformed with. Costs are for
    a batch of `batch_shape` rows and tokens on `hardware`, by default this machine. `memory` is
    what `recompute="auto"` may use on each rank: by default a named GPU's, or else any amount.
    Layers that repeat an earlier one are left out of the graphs, unless `every_layer`.
    """
    batch_shape = checked_shape(batch_shape)
    limit = None if memory is None else parse_size(memory)
    evaluator = PlanEvaluator(
        model_or_name, plan, example, hardware, None if every_layer else _FEW_LAYERS
    )
    plan = evaluator.plan
    kernel = describe_kernel(plan, torch.device("cpu"))
    estimate = evaluator.estimate(plan, batch_shape, limit)
    decisions, dry_compilation = evaluator.decisions(plan), evaluator.dry_compilation(plan)
    dry_compilation.record_sizes(microbatch_rows(batch_shape[0], plan, 0)[0], batch_shape[1])
    skipped = [*decisions.skipped, *dry_compilation.skipped]
    if evaluator.hardware.gpu or _is_on_gpu(model_or_name):  # The twin is traced on the CPU.
        skipped = [*(skip for skip in skipped if skip.by != PADDING_ON_A_GPU.by), PADDING_ON_A_GPU]
    return Report(
        evaluator.name,
        kernel,
        decisions,
        list(dict.fromkeys(skipped)),
        dry_compilation.fused,
        dry_compilation.graphs,
        batch_shape,
        estimate.collectives,
        estimate,
        dry_compilation.repeats,
    )


def _is_on_gpu(model_or_name: Any) -> bool:
    parameters = model_or_name.parameters() if isinstance(model_or_name, nn.Module) else ()
    return any(parameter.is_cuda for parameter in parameters)
