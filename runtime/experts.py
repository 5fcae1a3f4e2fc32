"""A stack of experts with their adapters, as one autograd node: the grouped quick backward."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lorapass.errors import ModelError
from lorapass.runtime.kernels import Part, kernel_for
from lorapass.runtime.linear import as_matrix, kernel_dtype
from lorapass.runtime.op import Op
from lorapass.runtime.sharding import COLUMN, Peers, Sharding
from lorapass.runtime.sites import Operands, Site, activation_dtype, fp32

# Odd, so that no two experts of a stack share the key of their dropout masks.
_KEY_STRIDE = 0x1E3779B97F4A7C15


class Routing(NamedTuple):
    """Which expert takes which part of `x`. With neither `ends` nor `picks`, `x[e]` goes to `e`.

    ends      `x` is a matrix sorted by expert, and each expert's rows end here
    sources   with `ends`: the sorted matrix is `x[sources]`, which is never formed
    picks     `x[i]` goes to expert `picks[i]`; or, if it is one number, all of `x` to that expert
    """

    ends: Any = None
    sources: Any = None
    picks: Any = None


class _Group(NamedTuple):
    expert: int
    rows: slice


@dataclass(frozen=True)
class LoraExperts(Op):
    """Each expert's linear on its own rows. It is called as `LoraLinears` is, with one site.

    The weight and the adapter have a first dim for the expert. A sharded site takes and gives local
    values: a column's `dx` and a row's result are this rank's terms of a sum.
    """

    site: Site
    arithmetic: torch.dtype

    def __call__(
        self,
        x: Tensor,
        operands: Sequence[Sequence[Any]],
        dtypes: Sequence[torch.dtype],
        routing: Sequence[Any],
    ) -> tuple[Tensor]:
        ends, sources, picks = routing
        (tensors,), (dtype,), experts = operands, dtypes, self.site.experts
        if self.site.sharding is not None and tensors[0].requires_grad and torch.is_grad_enabled():
            raise ModelError("a sharded expert's own weight cannot be trained")
        order, count = None, x.shape[:-1].numel()
        if ends is not None:
            stops = ends.tolist()
        elif picks is None:
            stops = [count // experts * (expert + 1) for expert in range(experts)]
        elif not getattr(picks, "ndim", 0):
            chosen = range(experts)[int(picks)]
            stops = [0] * chosen + [count]
        else:
            picks, order = torch.arange(experts, device=x.device)[picks].sort(stable=True)
            stops = (picks.bincount().cumsum(0) * x.shape[1:-1].numel()).tolist()
            x = x.index_select(0, order)
        if sources is not None:
            sources, count = sources + len(x) * (sources < 0), len(sources)
        y = _GroupedQuickBackward.apply(self, _groups(stops, count), sources, dtype, x, *tensors)
        return (y if order is None else y.index_select(0, order.argsort()),)

    @property
    def sharding(self) -> Sharding:
        assert self.site.sharding is not None
        return self.site.sharding

    @property
    def peers(self) -> Peers:
        return self.sharding.peers

    @property
    def is_row(self) -> bool:
        return self.site.sharding is not None and self.sharding.role != COLUMN

    def describe(self) -> str:
        format, role = self.site.format, f"; {self.sharding.role}" if self.site.sharding else ""
        shape = f"{self.site.experts} x {format.quant} {format.rows}x{format.cols}"
        return f"{shape}; {str(self.arithmetic).removeprefix('torch.')}{role}"


def _groups(stops: list[int], count: int) -> list[_Group]:
    """The experts that have rows."""
    spans = list(itertools.pairwise([0, *stops]))
    if any(not start <= stop <= count for start, stop in spans):
        raise ModelError(f"the experts' offsets must rise from 0 to at most {count}: {stops}")
    return [_Group(expert, slice(*span)) for expert, span in enumerate(spans) if span[0] < span[1]]


class _GroupedQuickBackward(torch.autograd.Function):
    """Saves `x` and each row's `x A^T`. An idle expert is never read, and gets zero gradients.

    Rows behind the last expert's give zeros.
    """

    @staticmethod
    def forward(
        ctx: Any,
        op: LoraExperts,
        groups: list[_Group],
        sources: Tensor | None,
        dtype: torch.dtype,
        x: Tensor,
        *tensors: Any,
    ) -> Tensor:
        operands, kernel = Operands(*tensors), kernel_for(x.device)
        rows = as_matrix(x.to(activation_dtype(op.arithmetic)))
        leading = x.shape[:-1] if sources is None else sources.shape
        y = x.new_empty((*leading, op.site.format.rows), dtype=kernel_dtype(dtype))
        results, projections = as_matrix(y), list[Any]()
        parts = list(_parts(op.site, operands, groups, len(results)))
        for (_, span), part in zip(groups, parts, strict=True):
            own = _rows_at(rows, sources, span)
            projections += kernel.forward(own, [part], [results[span]], op.arithmetic)
        results[_end_of(groups) :].zero_()

        is_adapted = operands.a is not None
        ctx.save_for_backward(
            rows if is_adapted or operands.weight.requires_grad else None,
            torch.cat(projections) if is_adapted and groups else None,
            sources, operands.a, operands.b,
        )  # fmt: skip
        ctx.op, ctx.groups, ctx.parts, ctx.x_shape, ctx.x_dtype = (
            op,
            groups,
            parts,
            x.shape,
            x.dtype,
        )
        return y.to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, projections, sources, a, _ = ctx.saved_tensors
        site, groups, kernel = ctx.op.site, ctx.groups, kernel_for(grad_y.device)
        grads = as_matrix(grad_y.to(kernel_dtype(grad_y.dtype)))
        needs_x, needs_weight = ctx.needs_input_grad[4:6]
        grad_x = _InputGradient(ctx, grads, sources) if needs_x else None
        # Only a user who unfreezes the experts themselves asks for this one.
        grad_weight = grads.new_zeros(site.shape, dtype=torch.float32) if needs_weight else None
        stacked = [] if a is None else _adapter_gradients(site, groups, a)
        for (expert, span), part in zip(groups, ctx.parts, strict=True):
            own = None if rows is None else _rows_at(rows, sources, span)
            pair: Any
            (pair,) = kernel.backward(
                own, [part], [grads[span]], [None if a is None else projections[span]],
                grad_x.target(span) if grad_x else None, ctx.op.arithmetic,
            )  # fmt: skip
            if grad_x:
                grad_x.commit(span)
            for stack, grad in zip(stacked, pair or (), strict=True):
                stack[expert] = grad
            if grad_weight is not None and own is not None:
                product = grads[span].float().T @ own.float()
                grad_weight[expert] = product.T if site.transposed else product
        grad_a, grad_b = stacked or (None, None)
        if stacked and ctx.op.is_row:
            grad_a = site.sharding.spread(grad_a, 2)
        elif stacked and site.sharding is not None:
            grad_b = site.sharding.spread(grad_b, 1)
        whole = None if grad_x is None else grad_x.whole
        return *[None] * 4, whole, grad_weight, None, grad_a, grad_b, None


class _InputGradient:
    """`dx`. Where rows were gathered, each expert's part is added to the rows that it came from."""

    def __init__(self, ctx: Any, like: Tensor, sources: Tensor | None) -> None:
        dtype = kernel_dtype(ctx.x_dtype) if sources is None else torch.float32
        self.whole, self._sources = like.new_empty(ctx.x_shape, dtype=dtype), sources
        self._rows = as_matrix(self.whole)
        self._rows[_end_of(ctx.groups) if sources is None else 0 :].zero_()

    def target(self, span: slice) -> Tensor:
        if self._sources is None:
            return self._rows[span]
        self._part = self._rows.new_empty(span.stop - span.start, self._rows.shape[1])
        return self._part

    def commit(self, span: slice) -> None:
        if self._sources is not None:
            self._rows.index_add_(0, self._sources[span], self._part)


def _parts(site: Site, operands: Operands, groups: list[_Group], tokens: int) -> Iterator[Part]:
    """An expert's dropout mask runs over its rows in the order in which it gets them."""
    weight, _, a, b, salt = site.own(operands)
    a, b, mask = fp32(a), fp32(b), site.mask(salt, tokens)
    for expert, _ in groups:
        own_a, own_b = (None, None) if a is None or b is None else (a[expert], b[expert])
        own = mask and mask._replace(key=(mask.key + expert * _KEY_STRIDE) % 2**63)
        yield Part(site.matrix(weight[expert]), site.format, None, own_a, own_b, site.scale, own)


def _adapter_gradients(site: Site, groups: list[_Group], a: Tensor) -> list[Tensor]:
    """Room for this rank's `dA` and `dB`, with the idle experts' zeros in it."""
    format, rank = site.format, a.shape[1]
    idle = sorted(set(range(site.experts)).difference(group.expert for group in groups))
    indices = torch.tensor(idle, dtype=torch.int64, device=a.device)
    shapes = (site.experts, rank, format.cols), (site.experts, format.rows, rank)
    return [a.new_empty(shape, dtype=torch.float32).index_fill_(0, indices, 0) for shape in shapes]


def _rows_at(rows: Tensor, sources: Tensor | None, span: slice) -> Tensor:
    return rows[span] if sources is None else rows.index_select(0, sources[span])


def _end_of(groups: list[_Group]) -> int:
    return groups[-1].rows.stop if groups else 0
