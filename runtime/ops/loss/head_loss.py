"""The output head and cross-entropy as one op that never holds `[tokens, vocabulary]`.

Only labelled tokens enter. The vocabulary is scanned in chunks with a running maximum, as flash
attention scans keys. With logits `z = f(x W^T + bias)`, softmax `p` and label `y`:

    loss = logsumexp(z) - z[y]
    dx   = sum over v != y of p[v] f'[v] W[v]  -  (1 - p[y]) f'[y] W[y]

The scan sums the first term as it goes, so backward only scales it. The label's term stays out of
the rounded matmul, where it would cancel. An adapter is `r` more columns: `s x A^T` beside `x`, and
`B` beside `W`. Only `dB`, or a head that is trained whole, needs a second scan.

Where the head is divided by vocabulary, each rank scans its classes, and the ranks merge their
running sums as one rank merges its chunks.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.errors import DataError
from lorapass.runtime.core import op_costs
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.int8_backward import allows_int8
from lorapass.runtime.core.op import declare
from lorapass.runtime.core.op_costs import FP32_BYTES, OpCost, Rank, Work, total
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
from lorapass.runtime.core.sharding import Sharding, TpGroup
from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels import KernelArgs, kernel_for
from lorapass.runtime.memory.heap import new_buffer
from lorapass.runtime.memory.host_copies import on_host, to_device
from lorapass.runtime.ops.collectives import CopyToRegion, group_of
from lorapass.runtime.ops.linear.lora_linears import as_matrix
from lorapass.runtime.ops.linear.site import Operands, Site, activation_dtype, fp32
from lorapass.runtime.ops.linear.site_op import SiteOp, share_of
from lorapass.runtime.ops.loss.online_softmax import label_columns, scan_and_shrink
from lorapass.runtime.ops.loss.soft_cap import soft_cap_
from lorapass.runtime.ops.loss.statistics import RunningStatistics
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.format import WeightFormat
from lorapass.runtime.quant.packed import Packed, select_rows
from lorapass.runtime.quant.rowwise import Rowwise

# A chunk of logits this large stays in the last-level cache.
_CHUNK_ELEMENTS = 2**20
# A GPU needs far more work than that to hide the cost of a launch.
_GPU_CHUNK_ELEMENTS = 2**25
_MIN_CHUNK_WIDTH = 512


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its logits before the loss.

    `f(z) = inner * z`, or with a soft cap `f(z) = cap * tanh(inner * z)`.
    """

    inner: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor | None:
        """Map `logits` in place. Return `f'` over `self.slope`, unless that is 1."""
        if self.cap is not None:
            return soft_cap_(logits, self.inner, self.cap)
        if self.inner != 1:
            logits.mul_(self.inner)
        return None

    @property
    def slope(self) -> float:
        """`f'(0)`."""
        return self.inner * (1.0 if self.cap is None else self.cap)


@dataclass(frozen=True)
class HeadLoss(SiteOp):
    """The op for an output head with its loss.

    `cross_entropy(f(linear(x)), labels)` for `x [..., in]` and a dense or `Rowwise` head.

    `tokens`, shaped like `labels`, says which row of the flattened `x` each label belongs to.
    With `statistics` it stands for `losses_and_statistics`, and has that result.
    """

    site: Site
    compute_dtype: torch.dtype
    logit_map: LogitMap
    ignore_index: int
    reduction: str
    statistics: tuple[str, ...] = ()
    traits = Trait.FUSED_LOSS
    host_operands = ("labels",)

    def __call__(
        self,
        x: Tensor,
        site_operands: Sequence[Any],
        tokens: Tensor,
        labels: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        if tokens.shape != labels.shape:
            raise DataError(f"{tuple(labels.shape)} labels for {tuple(tokens.shape)} tokens")
        weight, bias, a, b, salt = self.site.own(Operands(*site_operands))
        positions, tokens, targets, repeats = self._scanned(tokens, labels, x.device)
        with torch.autocast(x.device.type, enabled=False):
            all_rows = as_matrix(x)
            rows = all_rows.index_select(0, tokens).float()
            if (sharding := self.site.sharding) is not None:
                targets = targets - sharding.own_ranges[0][0]
                rows = CopyToRegion(sharding.tp_group)(rows)[0] if rows.requires_grad else rows
            projection = None
            if a is not None:
                dropped = rows
                if (mask := self.site.mask(salt, len(all_rows))) is not None:
                    dropped = rows * mask.factors(len(all_rows), x.shape[-1], x.device)[tokens]
                projection = self.site.scale * (dropped @ a.float().T)
            head = _Head(self, self.site.matrix(weight), fp32(bias), torch.is_grad_enabled())
            losses, statistics = _TokenLosses.apply(
                head, targets, rows, projection, fp32(b), head.weight, head.bias
            )
        if repeats is not None:
            losses, statistics = losses.index_select(0, repeats), statistics[repeats]
        if self.reduction == "none":
            values = torch.cat([losses[:, None], statistics], 1) if self.statistics else losses
            columns = values.shape[1:]
            spread = values.new_zeros(labels.numel(), *columns)
            return spread.index_copy(0, positions, values).view(labels.shape + columns).to(dtype)
        return (losses.mean() if self.reduction == "mean" else losses.sum()).to(dtype)

    @property
    def sharding(self) -> Sharding | None:
        return self.site.sharding

    def sites_with_operands(self, call: Any) -> list[tuple[Site, Operands]]:
        return [(self.site, Operands(*call.site_operands))]

    def result_type(self, call: Call) -> TensorType:
        (logits,) = self._result_types(call, call.x.shape[:-1], [call.dtype])
        columns = (1 + len(self.statistics),) if self.statistics else ()
        return logits.but(shape=(*call.labels.shape, *columns) if self.reduction == "none" else ())

    def layouts(self, call: Call) -> Layouts:
        layout = Layout.WHOLE if self.sharding is None else Layout.ENTERED
        adapters = dict.fromkeys(self._trained_adapters(call), layout)
        return Layouts(Layout.WHOLE, {call.x: Layout.WHOLE, **adapters})

    def collectives(self, call: Call) -> Iterator[Collective]:
        """Each rank's three running values for each token, and the sum of `dx`."""
        if self.sharding is not None:
            name, tokens = call.site_operands[0].name, call.labels.unpadded
            yield Collective(name, ALL_GATHER, FORWARD, 3 * self.tp_group.size * tokens * SUM_BYTES)
            if call.x.requires_grad:
                yield Collective(name, ALL_REDUCE, BACKWARD, tokens * call.x.shape[-1] * SUM_BYTES)

    def cost(self, call: Call, rank: Rank) -> OpCost:
        """Two scans in forward, which also sums `dx`. Backward scans only a head that trains."""
        # A packed `x` has fewer tokens than there are labels.
        tokens = min(call.labels.unpadded, math.prod(call.x.shape[:-1]))
        classes, features = self.site.format.rows, self.site.format.cols
        weights = classes * features * share_of(self.site, rank.tp_rank)
        rows = FP32_BYTES * tokens * features
        width = chunk_width(tokens, classes, rank.on_gpu)
        chunks, chunk = classes / width, FP32_BYTES * tokens * width
        scan = Work(2 * tokens * weights, 0, rows * chunks, weights, 3 * chunks)
        rescans = any(each is not None and each.requires_grad for each in call.site_operands)
        return OpCost(
            total([scan] * (2 if call.result.requires_grad else 1)),
            total([scan] * 2) if rescans else Work(0, 0, 4 * rows + call.x.bytes, 0, 4),
            extra=rows * (2 if rescans else 1),
            scratch=(
                2.5 * rows + chunk * (1.5 if rank.on_gpu else 1),
                rows + (chunk if rescans else 0),
            ),
        )

    def describe(self) -> str:
        cap = "" if self.logit_map.cap is None else f", soft cap {self.logit_map.cap:g}"
        results = ", ".join((self.reduction, *self.statistics))
        return f"{self.site.whole_format.rows} classes, {results}{cap}"

    def _scanned(
        self, tokens: Tensor, labels: Tensor, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The positions of the labels that count, and the token and the label of each scan.

        Rows that share a prefix repeat a token with its label. That is scanned once, and the last
        result then gives each position its scan.
        """
        labelled, classes = self._labelled(labels), self.site.whole_format.rows
        positions, targets = to_device(labelled, device)
        if tokens.is_cpu:
            keys = tokens.flatten()[labelled[0]] * classes + labelled[1]
            distinct, repeats = keys.unique(return_inverse=True)
            if len(distinct) < len(keys):
                both = to_device(torch.stack([distinct // classes, distinct % classes]), device)
                return positions, both[0], both[1], to_device(repeats, device)
        tokens = to_device(tokens, device).flatten().index_select(0, positions)
        return positions, tokens, targets, None

    def _labelled(self, labels: Tensor) -> Tensor:
        """`[2, n]` on the host: the positions of the labels that count, and those labels."""
        flat = on_host(labels)[0].flatten().long()
        (positions,) = (flat != self.ignore_index).nonzero(as_tuple=True)
        targets, classes = flat[positions], self.site.whole_format.rows
        outside = targets[(targets < 0) | (targets >= classes)]
        if outside.numel():
            raise DataError(f"label {int(outside[0])} is outside the model's {classes} classes")
        return torch.stack([positions, targets])


def chunk_width(tokens: int, classes: int, on_gpu: bool) -> int:
    """How many classes the scan takes at a time."""
    elements = _GPU_CHUNK_ELEMENTS if on_gpu else _CHUNK_ELEMENTS
    width = max(_MIN_CHUNK_WIDTH, elements // max(tokens, 1) // 256 * 256)
    # cuBLAS is several times slower on rows that do not start on 16 bytes.
    multiple = 8 if on_gpu else 1
    return min(width, ceil_div(classes, 4 * multiple) * multiple)


class _Chunk(NamedTuple):
    """The logits of some classes, and `f'` over the slope for each, unless that is 1."""

    classes: slice
    part: KernelArgs
    logits: Tensor
    flattening: Tensor | None

    def label_columns(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return label_columns(targets, self.classes.start, self.logits.shape[1])


class _Head(NamedTuple):
    """This rank's part of the head, for one call."""

    op: HeadLoss
    weight: Tensor
    bias: Tensor | None
    wants_grad: bool

    @property
    def format(self) -> WeightFormat:
        return self.op.site.format

    def values(self, classes: Tensor) -> Tensor:
        """The weight's rows for these classes."""
        if isinstance(self.format, Rowwise):
            return self.format.decode_rows(self.weight, classes)
        return self.weight[classes]

    def _part(self, span: slice) -> Packed:
        if isinstance(self.format, Rowwise):
            format = dataclasses.replace(self.format, window=None)
            return select_rows(Packed(format, self.weight), span)
        return Packed(Dense(span.stop - span.start, self.format.cols), self.weight[span])

    def chunks(self, rows: Tensor, projection: Tensor | None, b: Tensor | None) -> Iterator[_Chunk]:
        """The logits, a few classes at a time, each chunk in the memory of the one before."""
        tokens, classes = len(rows), self.format.rows
        width = chunk_width(tokens, classes, rows.is_cuda)
        buffer = new_buffer(rows, (tokens * width,))
        rounded = rows.to(activation_dtype(self.op.compute_dtype))
        for start in range(0, classes, width):
            span = slice(start, min(start + width, classes))
            format, weight = self._part(span)
            bias = None if self.bias is None else self.bias[span]
            part = KernelArgs(weight, format, bias, allows_int8=allows_int8())
            logits = buffer[: tokens * format.rows].view(tokens, format.rows)
            kernel_for(rows.device).forward(rounded, [part], [logits], self.op.compute_dtype)
            if projection is not None and b is not None:
                logits.addmm_(projection, b[span].T)
            flattening = self.op.logit_map.apply_(logits)
            yield _Chunk(span, part, logits, flattening)


class _TokenLosses(torch.autograd.Function):
    """The scan: the loss and statistics of each of the `rows`. It saves gradients, not logits."""

    @staticmethod
    def forward(
        ctx: Any,
        head: _Head,
        targets: Tensor,
        rows: Tensor,
        projection: Tensor | None,
        b: Tensor | None,
        *weight_and_bias: Tensor | None,  # The head's own, again so that autograd sees them.
    ) -> tuple[Tensor, Tensor]:
        wants_grad = head.wants_grad and any(ctx.needs_input_grad)
        peak = rows.new_full((len(rows), 1), torch.finfo(torch.float32).min)
        others = torch.zeros_like(peak)
        label_logits, label_flattening = torch.zeros_like(peak), torch.ones_like(peak)
        grad_rows = torch.zeros_like(rows)
        grad_projection = rows.new_zeros(len(rows), 0 if b is None else b.shape[1])
        running = RunningStatistics(head.op.statistics, rows)
        # Where only the product reads the exponentials, they may be rounded at once.
        is_plain = b is None and head.op.logit_map.cap is None and not head.op.statistics
        dtype = activation_dtype(head.op.compute_dtype) if is_plain else torch.float32

        for chunk in head.chunks(rows, projection, b):
            running.before_scan(chunk.logits)
            first = chunk.classes.start
            weights, decay = scan_and_shrink(
                chunk.logits, targets, first, (peak, others, label_logits),
                grad_rows if wants_grad and first else None, dtype,
            )  # fmt: skip
            running.after_scan(weights, decay)
            if not wants_grad:
                continue
            if chunk.flattening is not None:
                columns, is_here = chunk.label_columns(targets)
                label_flattening = chunk.flattening.gather(1, columns).where(
                    is_here, label_flattening
                )
                weights.mul_(chunk.flattening)
            kernel_for(rows.device).backward(
                None, [chunk.part], [weights], [None], grad_rows, head.op.compute_dtype,
                accumulate=True,
            )  # fmt: skip
            if b is not None:
                grad_projection.mul_(decay).addmm_(weights, b[chunk.classes])

        if (sharding := head.op.site.sharding) is not None:
            own_peak = peak
            peak, others, label_logits = _merge_ranks(sharding.tp_group, peak, others, label_logits)
            decay = (own_peak - peak).exp_()
            grad_rows.mul_(decay)
            grad_projection.mul_(decay)
            running.merge_ranks(group_of(sharding.tp_group), decay)
        total = others + (label_logits - peak).exp()
        log_total = peak + total.log()
        if wants_grad:
            positions = targets.clamp(0, head.format.rows - 1)
            label_weight = others * label_flattening * (positions == targets)[:, None]
            factor = head.op.logit_map.slope / total
            grad_rows.addcmul_(label_weight, head.values(positions), value=-1).mul_(factor)
            if b is not None:
                grad_projection.sub_(label_weight * b[positions]).mul_(factor)
            is_trained = any(ctx.needs_input_grad[4:])
            rescan = (log_total, targets, rows, projection, b) if is_trained else ()
            ctx.save_for_backward(grad_rows, grad_projection, *rescan)
            ctx.head = head
        statistics = running.result(peak, total, label_logits, head.op.site.whole_format.rows)
        ctx.mark_non_differentiable(statistics)
        return (log_total - label_logits).squeeze(1), statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, grad_projection, *rescan = ctx.saved_tensors
        grad = grad[:, None]
        head_grads: Sequence[Tensor | None] = (None, None, None)
        if rescan:
            with torch.autocast(grad.device.type, enabled=False):
                head_grads = _head_grads(ctx.head, ctx.needs_input_grad[4:], grad, *rescan)
        grad_projection = grad_projection * grad if ctx.needs_input_grad[3] else None
        return None, None, grad_rows * grad, grad_projection, *head_grads


def _merge_ranks(
    tp_group: TpGroup, peak: Tensor, others: Tensor, label_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Over all classes. A label's logit is 0 on the ranks that lack its class."""
    group, tokens = group_of(tp_group), len(peak)
    own = torch.cat([peak, others, label_logits], 1)
    everyone = group.all_gather(own, group.spans(group.size * tokens))
    peaks, sums, logits = everyone.view(group.size, tokens, 3).split(1, 2)
    peak = peaks.amax(0)
    return peak, (sums * (peaks - peak).exp()).sum(0), logits.sum(0)


def _head_grads(
    head: _Head,
    needs: Sequence[bool],
    grad: Tensor,
    log_total: Tensor,
    targets: Tensor,
    rows: Tensor,
    projection: Tensor | None,
    b: Tensor | None,
) -> list[Tensor | None]:
    """For `B`, the weight and the bias, as far as they are needed."""
    grad = grad * head.op.logit_map.slope
    inputs = [
        grad * source if needed and source is not None else None
        for needed, source in zip(needs, (projection, rows, 1.0), strict=True)
    ]
    grads = [t if t is None else t.new_empty(head.format.rows, t.shape[1]) for t in inputs]
    for chunk in head.chunks(rows, projection, b):
        error = chunk.logits.sub_(log_total).exp_()
        columns, is_here = chunk.label_columns(targets)
        error.scatter_add_(1, columns, -is_here.float())
        if chunk.flattening is not None:
            error.mul_(chunk.flattening)
        for target, scaled in zip(grads, inputs, strict=True):
            if target is not None and scaled is not None:
                torch.mm(error.T, scaled, out=target[chunk.classes])
    return [*grads[:2], None if grads[2] is None else grads[2][:, 0]]


@declare(
    Trait.RANK_LOCAL,
    result_type=lambda call: TensorType((*call.x.shape[:-1], 1), torch.int64),
    cost=op_costs.saves_nothing,
)
def token_numbers(x: Tensor) -> Tensor:
    """`[..., 1]` for `x [..., in]`: views of it tell where each token ends up."""
    return torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)
