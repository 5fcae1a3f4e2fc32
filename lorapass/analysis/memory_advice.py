"""When memory runs out in a load or a step, say which settings would fit."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lorapass.config.plan import Plan
from lorapass.execution.out_of_memory import (
    CPU_OUT_OF_MEMORY,
    OutOfMemoryError,
    is_cpu_out_of_memory,
)

_MARGIN = 0.95
_GENERAL_ADVICE = "Try --recompute full, more --microbatches, shorter rows, or more ranks."


@contextlib.contextmanager
def explaining_out_of_memory(
    model_or_name: Any,
    plan: Plan,
    device: torch.device,
    batch: Mapping[str, Any] | None,
    images: bool | None = None,
) -> Iterator[None]:
    """Turn running out of memory into an error with advice.

    `batch` is None while weights load, and `images` is then as for `load`.
    """
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        is_on_cpu = is_cpu_out_of_memory(error)
        is_on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not is_on_cpu and (not is_on_gpu or isinstance(error, OutOfMemoryError)):
            raise
        shape = None if batch is None else _shape_of(batch)
        when = "while the weights loaded" if batch is None else "in a step"
        when += f" of {shape[0]} x {shape[1]} tokens" if shape else ""
        if is_on_cpu:
            advice = "Try a smaller model, or more ranks." if batch is None else _GENERAL_ADVICE
            raise OutOfMemoryError(
                f"{CPU_OUT_OF_MEMORY}. Memory ran out {when}. {advice}"
            ) from error
        advice = _advice(model_or_name, plan, device, shape, images)
        raise OutOfMemoryError(f"CUDA out of memory. {device} ran out {when}. {advice}") from error


def _shape_of(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    tensors = (value for value in batch.values() if isinstance(value, torch.Tensor))
    return next(((len(each), each.shape[1]) for each in tensors if each.ndim > 1), None)


def _advice(
    model_or_name: Any,
    plan: Plan,
    device: torch.device,
    shape: tuple[int, int] | None,
    images: bool | None,
) -> str:
    # Imported late: a run that has enough memory never needs them.
    from lorapass.analysis.evaluator import DEFAULT_BATCH_SHAPE, PlanEvaluator
    from lorapass.analysis.remedies import as_advice, remedies
    from lorapass.costs.free_memory import format_size
    from lorapass.costs.hardware import Hardware

    shape = shape or DEFAULT_BATCH_SHAPE
    try:
        usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        # A step takes the same memory on every GPU.
        evaluator = PlanEvaluator(model_or_name, plan, hardware=Hardware(gpu="h100"), images=images)
        # Whatever the estimate says, this plan has not fitted.
        budget = min(
            usable, int(_MARGIN * evaluator.estimate(plan, shape, usable).fullest.peak_bytes)
        )
        advice = as_advice(remedies(evaluator, shape, budget))
        return " ".join(
            [f"It has {format_size(usable)} to use.", advice, *evaluator.omissions(plan)]
        )
    except Exception:  # A failed estimate must not hide the cause.
        return _GENERAL_ADVICE
