"""When memory runs out, say which settings would fit."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lorapass.config.plan import Plan
from lorapass.errors import RunError

_MARGIN = 0.95
# torch's words for it, which tools look for.
_ON_A_CPU = "DefaultCPUAllocator: can't allocate memory"
_GENERAL_ADVICE = "Try --recompute full, more --microbatches, shorter rows, or more ranks."


class OutOfMemoryError(RunError, torch.OutOfMemoryError):
    """Also torch's own error, and worded like it, for the tools that retry with smaller batches."""


@contextlib.contextmanager
def explaining_out_of_memory(
    model_or_name: Any, plan: Plan, device: torch.device, batch: Mapping[str, Any] | None
) -> Iterator[None]:
    """`batch` is None while the weights load."""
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
            raise OutOfMemoryError(f"{_ON_A_CPU}. Memory ran out {when}. {advice}") from error
        advice = _advice(model_or_name, plan, device, shape)
        raise OutOfMemoryError(f"CUDA out of memory. {device} ran out {when}. {advice}") from error


@contextlib.contextmanager
def explaining_cpu_out_of_memory(when: str) -> Iterator[None]:
    """Where no batch is known to give advice for."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_cpu_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"{_ON_A_CPU}. Memory ran out {when}.") from error


def is_cpu_out_of_memory(error: BaseException) -> bool:
    """torch's allocator raises a bare `RuntimeError`, and a mapping an `OSError`."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    words = (_ON_A_CPU, "DefaultCPUAllocator: not enough memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


def _shape_of(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    tensors = (value for value in batch.values() if isinstance(value, torch.Tensor))
    return next(((len(each), each.shape[1]) for each in tensors if each.ndim > 1), None)


def _advice(
    model_or_name: Any, plan: Plan, device: torch.device, shape: tuple[int, int] | None
) -> str:
    # These import the modules that import this one.
    from lorapass.analysis.evaluator import DEFAULT_BATCH_SHAPE, Study
    from lorapass.analysis.find_plan import as_advice, remedies
    from lorapass.costs.free_memory import format_size
    from lorapass.costs.hardware import Hardware

    shape = shape or DEFAULT_BATCH_SHAPE
    try:
        usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        study = Study(model_or_name, plan, hardware=Hardware(gpu="h100"))  # Any has its memory use.
        # Whatever the estimate says, this plan has not fitted.
        room = min(usable, int(_MARGIN * study.estimate(plan, shape, usable).fullest.peak_bytes))
        return f"It has {format_size(usable)} to use. {as_advice(remedies(study, shape, room))}"
    except Exception:  # A failed estimate must not hide the cause.
        return _GENERAL_ADVICE
