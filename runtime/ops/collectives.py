"""Collectives as autograd pairs: each op's backward is the transpose of its forward."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.op import Op, result_like
from lorapass.runtime.core.rules import (
    ALL_GATHER,
    ALL_REDUCE,
    BACKWARD,
    FORWARD,
    SUM_BYTES,
    Call,
    Collective,
    Layout,
    Layouts,
)
from lorapass.runtime.core.sharding import Sharding, TpGroup, indices_on
from lorapass.runtime.core.spans import even_spans, length
from lorapass.runtime.core.tensor_type import Shape, TensorType, shard_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.memory.host_copies import constant_on
from lorapass.runtime.tokens.layout import TokenLayout
from lorapass.runtime.transports.group import Group, find_group


def group_of(tp_group: TpGroup) -> Group:
    """The running process group that an op's constant names."""
    return find_group(tp_group.ranks, tp_group.mc2)


class _Pair(torch.autograd.Function):
    """A linear map, given as two functions: itself, and its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.transpose = backward
        # Detached, so that autograd lets later ops write to a result that is a view.
        return forward(x).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


@dataclass(frozen=True)
class CopyToRegion(Op):
    """The identity, where whole values enter local ops. Backward is one all-reduce for all."""

    tp_group: TpGroup
    traits = Trait.COLLECTIVE | Trait.ALIGNED | Trait.PURE
    caption = "all-reduce in backward"
    cost = staticmethod(op_costs.view)

    def __call__(self, *values: Tensor) -> tuple[Tensor, ...]:
        # A bucket stands at the top of its graph, whose own code may enable gradients later.
        with torch.enable_grad():
            return _CopyToRegion.apply(self.tp_group, *values)

    def result_type(self, call: Call) -> tuple[TensorType, ...]:
        return tuple(value.but() for value in call.values)

    def layouts(self, call: Call) -> Layouts:
        return Layouts(Layout.ENTERED, dict.fromkeys(call.values, Layout.WHOLE))

    def collectives(self, call: Call) -> Iterator[Collective]:
        is_bucket = all(value.is_parameter for value in call.values)
        name = "adapter gradients" if is_bucket else call.values[0].name
        yield Collective(name, ALL_REDUCE, BACKWARD, call.result.elements * SUM_BYTES)


class _CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tp_group: TpGroup, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.tp_group = tp_group
        return tuple(value.view_as(value) for value in values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *sum_together(group_of(ctx.tp_group), grads)


def sum_together(group: Group, terms: Sequence[Tensor]) -> list[Tensor]:
    """One all-reduce for many tensors."""
    if len(terms) == 1:
        return [group.all_reduce(terms[0])]
    sums = group.all_reduce(torch.cat([term.flatten().float() for term in terms]))
    parts = sums.split([term.numel() for term in terms])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, terms, strict=True)]


@dataclass(frozen=True)
class ReduceFromRegion(Op):
    """The whole value that is the sum of every rank's term."""

    tp_group: TpGroup
    traits = Trait.COLLECTIVE
    caption = "all-reduce"
    cost = staticmethod(op_costs.saves_nothing)

    def __call__(self, x: Tensor) -> Tensor:
        return _Pair.apply(x, group_of(self.tp_group).all_reduce, lambda grad: grad)

    def result_type(self, call: Call) -> TensorType:
        return result_like(call)

    def layouts(self, call: Call) -> Layouts:
        return Layouts(Layout.WHOLE, {call.x: Layout.LOCAL})

    def collectives(self, call: Call) -> Iterator[Collective]:
        yield Collective("", ALL_REDUCE, FORWARD, call.result.bytes)


@dataclass(frozen=True)
class TakeShard(Op):
    """The positions along `dim` that are among `indices`, in each stretch of `period`."""

    dim: int
    period: int
    indices: tuple[int, ...]
    traits = Trait.TAKES_SHARD | Trait.ALIGNED | Trait.RANK_LOCAL
    cost = staticmethod(op_costs.part)

    def __call__(self, x: Tensor) -> Tensor:
        periods = x.unflatten(self.dim, (x.shape[self.dim] // self.period, self.period))
        if self._is_run:
            taken = periods.narrow(self.dim + 1, self.indices[0], len(self.indices))
        else:
            taken = periods.index_select(
                self.dim + 1, constant_on(x.device, torch.tensor, self.indices)
            )
        return taken.flatten(self.dim, self.dim + 1)

    def result_type(self, call: Call) -> TensorType:
        shape = list(call.x.shape)
        size = shape[self.dim]
        periods = size // self.period if isinstance(size, int) else size / self.period
        shape[self.dim] = periods * len(self.indices)
        return call.x.but(shape=tuple(shape))

    def layouts(self, call: Call) -> Layouts:
        summed = Layout.LOCAL | Layout.ENTERED
        allowed = summed if call.x.requires_grad else summed | Layout.WHOLE
        return Layouts(Layout.LOCAL, {call.x: allowed})

    @property
    def _is_run(self) -> bool:
        first = self.indices[0]
        return self.indices == tuple(range(first, first + len(self.indices)))

    def describe(self) -> str:
        return f"{len(self.indices)} of {self.period} in dim {self.dim}"


@dataclass(frozen=True)
class GatherFeatures(Op):
    """A column-parallel linear's local result, made whole."""

    sharding: Sharding
    traits = Trait.GATHERS | Trait.ALIGNED_TOKENS | Trait.PURE
    caption = "all-gather"
    cost = staticmethod(op_costs.saves_nothing)

    def __call__(self, x: Tensor) -> Tensor:
        return _Pair.apply(x, self._gather, self._own_gradient)

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, shape=(*call.x.shape[:-1], self.sharding.features))

    def layouts(self, call: Call) -> Layouts:
        return Layouts(Layout.WHOLE, {call.x: Layout.LOCAL})

    def collectives(self, call: Call) -> Iterator[Collective]:
        """An all-gather, in which each rank sends as much as the one with the most features."""
        widest = max(sum(stop - start for start, stop in own) for own in self.sharding.ranges)
        values = math.prod(call.x.shape[:-1]) * widest * self.sharding.tp_group.size
        yield Collective("", ALL_GATHER, FORWARD, values * call.x.dtype.itemsize)

    def _gather(self, local: Tensor) -> Tensor:
        shares = [indices_on(local.device, ranges) for ranges in self.sharding.ranges]
        tokens, width = math.prod(local.shape[:-1]), max(map(len, shares))
        own = local.new_zeros(tokens, width)
        own[:, : local.shape[-1]] = local.reshape(tokens, local.shape[-1])
        spans = even_spans(tokens * len(shares), len(shares))
        everyone = group_of(self.sharding.tp_group).all_gather(own, spans)
        whole = local.new_empty(tokens, self.sharding.features)
        for share, span in zip(shares, spans, strict=True):
            whole[:, share] = everyone[span, : len(share)]
        return whole.view(*local.shape[:-1], self.sharding.features)

    def _own_gradient(self, grad: Tensor) -> Tensor:
        own = grad[..., indices_on(grad.device, self.sharding.own_ranges)]
        return own * constant_on(grad.device, Sharding.is_first_holder, self.sharding)


@dataclass(frozen=True)
class SplitTokens(Op):
    """The op that keeps only this rank's tokens.

    `[..., features]`, broadcast to the `leading` sizes, to `[1, ..., own tokens, features]`.
    """

    tp_group: TpGroup
    traits = Trait.COLLECTIVE
    caption = "all-gather in backward"
    cost = staticmethod(op_costs.saves_nothing)

    def __call__(self, x: Tensor, leading: Sequence[int]) -> Tensor:
        layout = TokenLayout(tuple(leading), tp_group=self.tp_group)
        return _Pair.apply(
            x.expand(*leading, x.shape[-1]),
            partial(_own_tokens, layout),
            partial(_all_tokens, layout),
        )

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, shape=(*token_shard_shape(call.leading), call.x.shape[-1]))

    def layouts(self, call: Call) -> Layouts:
        return Layouts(Layout.TOKEN_SHARD, {call.x: Layout.WHOLE})

    def collectives(self, call: Call) -> Iterator[Collective]:
        if call.result.requires_grad:
            whole = math.prod(call.leading) * call.x.shape[-1] * call.x.dtype.itemsize
            yield Collective(call.x.name, ALL_GATHER, BACKWARD, whole)


@dataclass(frozen=True)
class GatherTokens(Op):
    """The inverse of `SplitTokens`."""

    tp_group: TpGroup
    traits = Trait.GATHERS
    caption = "all-gather"
    cost = staticmethod(op_costs.saves_nothing)

    def __call__(self, x: Tensor, leading: Sequence[int]) -> Tensor:
        layout = TokenLayout(tuple(leading), tp_group=self.tp_group)
        return _Pair.apply(x, partial(_all_tokens, layout), partial(_own_tokens, layout))

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, shape=(*call.leading, call.x.shape[-1]))

    def layouts(self, call: Call) -> Layouts:
        return Layouts(Layout.WHOLE, {call.x: Layout.TOKEN_SHARD})

    def collectives(self, call: Call) -> Iterator[Collective]:
        yield Collective(call.x.name, ALL_GATHER, FORWARD, call.result.bytes)


def token_shard_shape(leading: Shape) -> Shape:
    """A token shard's sizes but the last, from those of the whole value."""
    return (*[1] * (len(leading) - 1), shard_of(math.prod(leading)))


def _own_tokens(layout: TokenLayout, whole: Tensor) -> Tensor:
    # A copy, or whoever saves the shard would keep the whole.
    return layout.as_shard(whole.reshape(layout.count, whole.shape[-1])[layout.own].clone())


def _all_tokens(layout: TokenLayout, shard: Tensor) -> Tensor:
    assert layout.tp_group is not None
    own = shard.reshape(length(layout.own), shard.shape[-1])
    whole = group_of(layout.tp_group).all_gather(own, layout.spans)
    return whole.view(*layout.shape, shard.shape[-1])
