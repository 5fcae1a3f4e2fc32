"""The steps that a lowering may take, and their eager form."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lorapass.runtime.core.op import Op

# A tensor, or a node that stands for one.
TensorLike = Any


class Builder(Protocol):
    """Computes with values, or records the computation."""

    def type_of(self, value: TensorLike) -> Any:
        """Something with the value's `shape`, `ndim` and `dtype`."""

    def needs_gradient(self, value: TensorLike) -> bool: ...

    def call(self, op: Op, *arguments: Any) -> TensorLike:
        """Apply one of lorapass's ops. If it has several results, `item` takes one."""

    def item(self, results: TensorLike, index: int) -> TensorLike: ...

    def elementwise(
        self, function: Callable[[Any, Any], Any], x: TensorLike, other: Any
    ) -> TensorLike:
        """`function(x, other)`, such as `operator.add`, for a result of `x`'s shape and dtype."""

    def cast(self, x: TensorLike, dtype: torch.dtype) -> TensorLike: ...

    def transpose(self, x: TensorLike) -> TensorLike:
        """Swap the last two dims."""

    def expand(self, x: TensorLike, count: int) -> TensorLike:
        """A matrix, or a batch of one, as a batch of `count`."""


class EagerBuilder:
    """The `Builder` whose values are tensors."""

    def type_of(self, value: Tensor) -> Tensor:
        return value

    def needs_gradient(self, value: Tensor) -> bool:
        return value.requires_grad and torch.is_grad_enabled()

    def call(self, op: Op, *arguments: Any) -> Any:
        return op(*arguments)

    def item(self, results: tuple[Tensor, ...], index: int) -> Tensor:
        return results[index]

    def elementwise(self, function: Callable[[Any, Any], Any], x: Tensor, other: Any) -> Tensor:
        return function(x, other)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def transpose(self, x: Tensor) -> Tensor:
        return x.mT

    def expand(self, x: Tensor, count: int) -> Tensor:
        return x.expand(count, -1, -1)
