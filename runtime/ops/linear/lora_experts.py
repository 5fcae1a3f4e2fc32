"""A stack of experts with their adapters, as one autograd node: the grouped quick backward."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.int8_backward import allows_int8
from lorapass.runtime.core.op_costs import OpCost, Rank
from lorapass.runtime.core.rules import Call, Layout, Layouts
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels import KernelArgs, kernel_for
from lorapass.runtime.kernels.grouped import SortedRows, mask_of_expert
from lorapass.runtime.memory.heap import new_buffer
from lorapass.runtime.memory.host_copies import to_device
from lorapass.runtime.ops.linear.grouped_experts import (
    AllExpertsAtOnce,
    StackCall,
    grouped_experts_for,
    whole_adapter_grads,
)
from lorapass.runtime.ops.linear.lora_linears import as_matrix, kernel_dtype
from lorapass.runtime.ops.linear.site import Operands, Site, activation_dtype, fp32
from lorapass.runtime.ops.linear.site_op import SiteOp
from lorapass.runtime.ops.recompute import is_rerun
from lorapass.runtime.transports.interface import length


class Routing(NamedTuple):
    """Which expert takes which part of `x`. With neither `ends` nor `picks`, `x[e]` goes to `e`.

    ends      `x` is a matrix sorted by expert, and each expert's rows end here
    sources   with `ends`: the sorted matrix is `x[sources]`, which is never formed
    picks     `x[i]` goes to expert `picks[i]`; or, if it is one number, all of `x` to that expert
    slots     with `ends`: sorted row `i` is choice `slots[i]` of the flattened `weights`
    weights   `[tokens, choices, 1]`: the result is each token's weighted sum over its choices
    """

    ends: Any = None
    sources: Any = None
    picks: Any = None
    slots: Any = None
    weights: Any = None


class _Group(NamedTuple):
    expert: int
    rows: slice


@dataclass(frozen=True)
class LoraExperts(SiteOp):
    """Each expert's linear on its own rows. It is called as `LoraLinears` is, with one site.

    The weight and the adapter have a first dim for the expert. A sharded site takes and gives local
    values: a column's `dx` and a row's result are this rank's terms of a sum.
    """

    site: Site
    compute_dtype: torch.dtype
    traits = Trait.LINEAR | Trait.EXPERTS | Trait.RANK_LOCAL

    def __call__(
        self,
        x: Tensor,
        site_operands: Sequence[Sequence[Any]],
        dtypes: Sequence[torch.dtype],
        routing: Sequence[Any],
        *,
        ends_region: bool = False,
    ) -> tuple[Tensor]:
        ends, sources, picks, slots, weights = routing
        (tensors,), (dtype,), experts = site_operands, dtypes, self.site.experts
        trains_weight = tensors[0].requires_grad and torch.is_grad_enabled()
        if self.site.sharding is not None and trains_weight:
            raise ModelError("a sharded expert's own weight cannot be trained")
        order, count = None, x.shape[:-1].numel()
        if ends is None and picks is None:
            ends = torch.arange(1, experts + 1, device=x.device) * (count // experts)
        elif ends is None and not getattr(picks, "ndim", 0):
            ends = [0] * range(experts)[int(picks)] + [count]
        elif ends is None:
            everyone = torch.arange(experts, device=x.device)
            picks, order = everyone[picks].sort(stable=True)
            ends = torch.searchsorted(picks, everyone, right=True) * x.shape[1:-1].numel()
            x = x.index_select(0, order)
        leading, targets, factors = x.shape[:-1], None, None
        if sources is not None:
            sources, count, leading = sources + len(x) * (sources < 0), len(sources), sources.shape
        if weights is not None:
            leading, targets = weights.shape[:1], slots // weights.shape[1]
            factors = weights.reshape(-1, 1).float().index_select(0, slots)
        only_saves = ends_region and is_rerun.get()
        if isinstance(ends, Tensor) and grouped_experts_for(x.device) and not trains_weight:
            rows = SortedRows(ends.contiguous(), count, sources, targets, None)
            call = StackCall(self.site, self.compute_dtype, rows, leading, dtype, only_saves)
            y = AllExpertsAtOnce.apply(call, x, factors, *tensors)
        else:
            stops = ends.tolist() if isinstance(ends, Tensor) else ends
            traffic = _ExpertRouting(_groups(stops, count), sources, targets, leading, only_saves)
            y = _OneExpertAtATime.apply(self, traffic, dtype, x, factors, *tensors)
        return (y if order is None else y.index_select(0, order.argsort()),)

    @property
    def sharding(self) -> Any:
        return self.site.sharding

    def sites_with_operands(self, call: Any) -> list[tuple[Site, Operands]]:
        return [(self.site, Operands(*tensors)) for tensors in call.site_operands]

    def result_type(self, call: Call) -> tuple[TensorType, ...]:
        routing, leading = Routing(*call.routing), call.x.shape[:-1]
        if routing.weights is not None:
            leading = routing.weights.shape[:1]
        elif routing.sources is not None:
            leading = routing.sources.shape
        return self._result_types(call, leading, call.dtypes, routing.weights)

    def layouts(self, call: Call) -> Layouts | None:
        if self.sharding is None:
            return None
        required = dict.fromkeys(self._trained_adapters(call), Layout.ENTERED)
        if (weights := Routing(*call.routing).weights) is not None and weights.requires_grad:
            required[weights] = Layout.ENTERED
        whole = Layout.ENTERED if call.x.requires_grad else Layout.WHOLE
        return Layouts(Layout.LOCAL, {call.x: Layout.LOCAL if self.is_row else whole, **required})

    def cost(self, call: Call, rank: Rank) -> OpCost:
        routing = Routing(*call.routing)
        indices = routing.sources or routing.slots
        trains_router = routing.weights is not None and routing.weights.requires_grad
        return self._linears_cost(call, rank, indices and indices.shape[0], trains_router)

    def describe(self) -> str:
        format, role = self.site.format, f"; {self.sharding.role}" if self.site.sharding else ""
        shape = f"{self.site.experts} x {format.quant} {format.rows}x{format.cols}"
        return f"{shape}; {str(self.compute_dtype).removeprefix('torch.')}{role}"


def _groups(stops: list[int], count: int) -> list[_Group]:
    """The experts that have rows."""
    spans = list(itertools.pairwise([0, *stops]))
    if any(not start <= stop <= count for start, stop in spans):
        raise ModelError(f"the experts' offsets must rise from 0 to at most {count}: {stops}")
    return [_Group(expert, slice(*span)) for expert, span in enumerate(spans) if span[0] < span[1]]


class _ExpertRouting(NamedTuple):
    """Sorted row `i` is `x[sources[i]]`, and adds to row `targets[i]` of the result.

    `leading` has the result's sizes but the last. With `only_saves`, its values do not matter.
    """

    groups: list[_Group]
    sources: Tensor | None
    targets: Tensor | None
    leading: tuple[int, ...]
    only_saves: bool


class _OneExpertAtATime(torch.autograd.Function):
    """Saves `x` and each row's `x A^T`. An idle expert is never read, and gets zero gradients.

    Rows behind the last expert's give zeros. A row's result is multiplied by its factor.
    An expert is linear, so `g . y = dx . x`: the factor's gradient needs no saved result.
    """

    @staticmethod
    def forward(
        ctx: Any,
        op: LoraExperts,
        traffic: _ExpertRouting,
        dtype: torch.dtype,
        x: Tensor,
        factors: Tensor | None,
        *tensors: Any,
    ) -> Tensor:
        operands, kernel = Operands(*tensors), kernel_for(x.device)
        groups, sources, targets, leading, only_saves = traffic
        rows = as_matrix(x.to(activation_dtype(op.compute_dtype)))
        y = _Results(x, (*leading, op.site.format.rows), dtype, groups, targets, factors)
        parts = list(_parts(op.site, operands, groups, len(rows if sources is None else sources)))
        projections: list[Any] = []
        for (_, span), part in zip(groups, parts, strict=True):
            own, room = _rows_at(rows, sources, span), y.room_for(span)
            if only_saves:
                projections += kernel.forward(
                    own, [part.a_alone()], [room[:, :0]], op.compute_dtype
                )
            else:
                projections += kernel.forward(own, [part], [room], op.compute_dtype)
                y.accept(span, room)

        is_adapted = operands.a is not None
        ctx.save_for_backward(
            rows if is_adapted or any(ctx.needs_input_grad[4:6]) else None,
            torch.cat(projections) if is_adapted and groups else None,
            factors, operands.a, operands.b,
        )  # fmt: skip
        ctx.op, ctx.traffic, ctx.parts = op, traffic, parts
        ctx.x_shape, ctx.x_dtype = x.shape, x.dtype
        return y.whole.to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, projections, factors, a, _ = ctx.saved_tensors
        site, kernel = ctx.op.site, kernel_for(grad_y.device)
        groups, sources, targets, *_ = ctx.traffic
        grads = as_matrix(grad_y.to(kernel_dtype(grad_y.dtype)))
        needs_x, needs_factors, needs_weight = ctx.needs_input_grad[3:6]
        dx = None
        if needs_x or needs_factors:
            dx = _Results(grads, ctx.x_shape, ctx.x_dtype, groups, sources, factors)
        grad_factors: Any = torch.zeros_like(factors) if needs_factors else None
        # Only a user who unfreezes the experts themselves asks for this one.
        grad_weight: Any = (
            grads.new_zeros(site.shape, dtype=torch.float32) if needs_weight else None
        )
        stacked = [] if a is None else _adapter_gradients(site, groups, a)
        for (expert, span), part in zip(groups, ctx.parts, strict=True):
            own: Any = None if rows is None else _rows_at(rows, sources, span)
            grad, room = _rows_at(grads, targets, span), dx.room_for(span) if dx else None
            x = _times(own, factors, span) if a is not None or needs_weight else None
            projection = None if a is None else _times(projections[span], factors, span)
            pair: Any = kernel.backward(
                x, [part], [grad], [projection], room, ctx.op.compute_dtype
            )[0]
            for stack, adapter_grad in zip(stacked, pair or (), strict=True):
                stack[expert] = adapter_grad
            if needs_factors:
                torch.sum(room * own, 1, keepdim=True, out=grad_factors[span])
            if dx is not None and room is not None:
                dx.accept(span, room)
            if needs_weight and x is not None:
                product = grad.float().T @ x.float()
                grad_weight[expert] = product.T if site.transposed else product
        grad_a, grad_b = whole_adapter_grads(site, *(stacked or (None, None)))
        grad_x = dx.whole if dx and needs_x else None
        return None, None, None, grad_x, grad_factors, grad_weight, None, grad_a, grad_b, None


class _Results:
    """Collects the experts' rows, each times its factor. With `places`, it adds them up there."""

    def __init__(
        self,
        like: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        groups: list[_Group],
        places: Tensor | None,
        factors: Tensor | None,
    ) -> None:
        self._places, self._factors = places, factors
        self._is_direct = places is None and factors is None
        dtype = kernel_dtype(dtype) if places is None else torch.float32
        self.whole = new_buffer(like, shape, dtype)
        self._rows = as_matrix(self.whole)
        self._rows[groups[-1].rows.stop if groups and places is None else 0 :].zero_()

    def room_for(self, span: slice) -> Tensor:
        if self._is_direct:
            return self._rows[span]
        return self._rows.new_empty(length(span), self._rows.shape[1], dtype=torch.float32)

    def accept(self, span: slice, room: Tensor) -> None:
        if self._factors is not None:
            room.mul_(self._factors[span])
        if self._places is not None:
            self._rows.index_add_(0, self._places[span], room)
        elif not self._is_direct:
            self._rows[span] = room


def _parts(
    site: Site, operands: Operands, groups: list[_Group], tokens: int
) -> Iterator[KernelArgs]:
    """An expert's dropout mask runs over its rows in the order in which it gets them."""
    weight, _, a, b, salt = site.own(operands)
    a, b, mask = fp32(a), fp32(b), site.mask(salt, tokens)
    for expert, _ in groups:
        own_a, own_b = (None, None) if a is None or b is None else (a[expert], b[expert])
        own = mask_of_expert(mask, expert)
        matrix, in_int8 = site.matrix(weight[expert]), allows_int8()
        yield KernelArgs(
            matrix, site.format, None, own_a, own_b, site.scale, own, allows_int8=in_int8
        )


def _adapter_gradients(site: Site, groups: list[_Group], a: Tensor) -> list[Tensor]:
    """Room for this rank's `dA` and `dB`, with the idle experts' zeros in it."""
    format, rank = site.format, a.shape[1]
    idle = sorted(set(range(site.experts)).difference(group.expert for group in groups))
    indices = to_device(torch.tensor(idle, dtype=torch.int64, device="cpu"), a.device)
    shapes = (site.experts, rank, format.cols), (site.experts, format.rows, rank)
    return [a.new_empty(shape, dtype=torch.float32).index_fill_(0, indices, 0) for shape in shapes]


def _rows_at(rows: Tensor, sources: Tensor | None, span: slice) -> Tensor:
    return rows[span] if sources is None else rows.index_select(0, sources[span])


def _times(rows: Tensor, factors: Tensor | None, span: slice) -> Tensor:
    return rows if factors is None else rows * factors[span]
