"""When a GPU runs out of memory, say which settings would fit."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lorapass.errors import RunError
from lorapass.plan import Plan

_MARGIN = 0.95


class OutOfMemoryError(RunError, torch.OutOfMemoryError):
    """Also torch's own error, and worded like it, for the tools that retry with smaller batches."""


@contextlib.contextmanager
def explaining_out_of_memory(
    model_or_name: Any, plan: Plan, device: torch.device, batch: Mapping[str, Any] | None
) -> Iterator[None]:
    """`batch` is None while the weights load."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error, OutOfMemoryError):
            raise
        shape = None if batch is None else _shape_of(batch)
        when = "while the weights loaded" if batch is None else "in a step"
        when += f" of {shape[0]} x {shape[1]} tokens" if shape else ""
        advice = _advice(model_or_name, plan, device, shape)
        raise OutOfMemoryError(f"CUDA out of memory. {device} ran out {when}. {advice}") from error


def _shape_of(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    tensors = (value for value in batch.values() if isinstance(value, torch.Tensor))
    return next(((len(each), each.shape[1]) for each in tensors if each.ndim > 1), None)


def _advice(
    model_or_name: Any, plan: Plan, device: torch.device, shape: tuple[int, int] | None
) -> str:
    # These import the modules that import this one.
    from lorapass.costs.devices import Hardware
    from lorapass.costs.room import format_size
    from lorapass.planning import as_advice, remedies
    from lorapass.study import DEFAULT_BATCH_SHAPE, Study

    shape = shape or DEFAULT_BATCH_SHAPE
    try:
        usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        study = Study(model_or_name, plan, hardware=Hardware(gpu="h100"))  # Any has its memory use.
        # Whatever the estimate says, this plan has not fitted.
        room = min(usable, int(_MARGIN * study.estimate(plan, shape, usable).fullest.peak_bytes))
        return f"It has {format_size(usable)} to use. {as_advice(remedies(study, shape, room))}"
    except Exception:  # A failed estimate must not hide the cause.
        return "Try --recompute full, more --microbatches, shorter rows, or more GPUs."
