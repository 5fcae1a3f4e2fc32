"""Example values for copied nodes.

A copy shares the template's fake tensors, since new ones take a millisecond each. But passes learn
from shared memory what an in-place op writes to, so the values that share memory with a stamp's
inputs or results are made anew.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager


def memory_of(value: Any) -> int | None:
    """What a tensor has in common with its views. None for anything without memory of its own."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_dense and torch._C._has_storage(value) else None


def signature(example: Tensor) -> Hashable:
    """All that a trace can tell of a tensor. Comparing two adds no guard."""
    sizes = tuple(map(formula, (*example.shape, *example.stride())))
    flags = (example.requires_grad, example.is_leaf, isinstance(example, torch.nn.Parameter))
    return sizes, example.dtype, example.device, flags


def formula(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


class _Computed(torch.autograd.Function):
    """Makes a tensor the result of an op, as a leaf may not be written to."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: list[Tensor]) -> Tensor:
        return result.pop()


def fresh_like(example: Any) -> Tensor:
    """A fake tensor like `example`, with other memory."""
    mode = example.fake_mode
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        empty = torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device="meta"
        )
    result: Tensor = FakeTensor(mode, empty, example.device)
    if example.requires_grad:
        with torch.enable_grad():
            result = _Computed.apply(torch.empty(0, requires_grad=True), [result])
    torch._C._autograd._unsafe_set_version_counter((result,), (example._version,))
    return result


class Renewal:
    """Turns the template's examples into those of one stamp."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._memories: dict[int | None, tuple[Tensor, Tensor]] = {}

    def replace(self, old: Any, new: Any) -> None:
        """Let `new` stand for `old`, and its views for the views of `old`."""
        if isinstance(old, Tensor) and old is not new:
            self._tensors[id(old)] = new
            self._memories.setdefault(memory_of(old), (old, new))

    def has(self, old: Tensor) -> bool:
        return memory_of(old) in self._memories

    def __call__(self, example: Any) -> Any:
        if type(example) in (tuple, list):
            return type(example)(map(self, example))
        if not isinstance(example, FakeTensor) or not self.has(example):
            return example
        if id(example) not in self._tensors:
            self._tensors[id(example)] = self._view_like(example)
        return self._tensors[id(example)]

    def _view_like(self, example: Any) -> Tensor:
        old, new = self._memories[memory_of(example)]
        mode = example.fake_mode
        with mode, mode.shape_env.suppress_guards(), torch.enable_grad():
            offset = example.storage_offset() - old.storage_offset() + new.storage_offset()
            base = new if example.requires_grad else new.detach()
            return base.as_strided(example.shape, example.stride(), offset)
