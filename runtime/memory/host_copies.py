"""Traffic between the host and a GPU. A step should wait for its GPU at most once.

So whatever decides a shape or a branch, such as which tokens have labels, is computed on the host,
from the host's copy of the batch.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

# By the storage of a tensor on a GPU: which view of it is known, and that view's values.
_COPIES: "weakref.WeakKeyDictionary[Any, tuple[Any, Tensor]]" = weakref.WeakKeyDictionary()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`. Unlike `.to`, it does not wait for the GPU's queued work."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    # A copy of its own, which torch keeps from reuse until the GPU has read it.
    return tensor.clone().pin_memory().to(device, non_blocking=True)


def mirrored(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, whose values `on_host` knows until something writes to it."""
    moved = to_device(tensor, device)
    if moved is not tensor:
        _remember(moved, tensor.clone())
    return moved


def on_host(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Integer or boolean tensors on the host. All that are not known come in a single read."""
    found = [tensor if tensor.is_cpu else _known_copy(tensor) for tensor in tensors]
    unknown = [tensor for tensor, copy in zip(tensors, found, strict=True) if copy is None]
    read = iter(_read_together(unknown))
    return tuple(next(read) if copy is None else copy for copy in found)


def constant_value(scalar: Tensor) -> int:
    """The value of an integer that never changes. Only the first call waits for it."""
    if scalar.is_cpu:
        return int(scalar)
    (copy,) = on_host(scalar)
    _remember(scalar, copy)
    return int(copy)


@functools.cache
def constant_on(device: torch.device, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """`make(*arguments)`, copied to `device` once. Nothing may write to it."""
    with torch.inference_mode(False):
        return make(*arguments).to(device)


def is_index_like(value: Any) -> bool:
    """Whether it is like a batch's ids, masks and labels: small, and able to decide shapes."""
    if not isinstance(value, Tensor):
        return False
    return value.ndim <= 2 and not (value.is_floating_point() or value.is_complex())


def _read_together(tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) < 2:
        return [tensor.cpu() for tensor in tensors]
    flat = torch.cat([tensor.flatten().long() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def _remember(tensor: Tensor, copy: Tensor) -> None:
    _COPIES[tensor.untyped_storage()] = _view_of(tensor), copy


def _known_copy(tensor: Tensor) -> Tensor | None:
    view, copy = _COPIES.get(tensor.untyped_storage(), (None, None))
    return copy if view == _view_of(tensor) else None


def _view_of(tensor: Tensor) -> Any:
    # An inference tensor does not count the writes to it, so it equals nothing.
    version = object() if tensor.is_inference() else tensor._version
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, version
