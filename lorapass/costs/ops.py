"""What each op keeps for backward, borrows while it runs, and computes.

`RULES` is the one table, by `op_name`. An op that it lacks is taken to save its inputs and its
result, and torch's formulas count its FLOPs.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from lorapass.costs.values import Values, item_index, needs_gradient, share_of
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import (
    ACTIVATIONS,
    CASTS,
    MATMUL_OPS,
    PERMUTES,
    POINTWISE,
    RESHAPES,
    op_name,
)
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.tensor_parallel.traffic import labelled_tokens
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.sharding import ROW
from lorapass.runtime.ops.linear.lora_experts import Routing
from lorapass.runtime.ops.linear.site import activation_dtype
from lorapass.runtime.ops.sharded.linear import ShardedLinears

_FP32 = 4
_LOGITS_IN_A_CHUNK, _LEAST_CHUNK_WIDTH = 2**20, 512


class Work(NamedTuple):
    """FLOPs in the linears' arithmetic and in others, bytes read and written, weights, calls."""

    linear_flops: float = 0
    other_flops: float = 0
    bytes_moved: float = 0
    weights_read: float = 0
    calls: float = 0

    @property
    def flops(self) -> float:
        return self.linear_flops + self.other_flops


def total(works: Sequence[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


class OpCost(NamedTuple):
    """`saves` has inputs, or the op's own node. `extra` is the bytes of other saved tensors.

    A result that `is_view` shares its first input's memory. An op that `passes_gradient` makes no
    new tensor in backward. `scratch` is the bytes that it borrows in forward and in backward.
    """

    forward: Work = Work()
    backward: Work = Work()
    saves: Sequence[Any] = ()
    extra: float = 0
    is_view: bool = False
    passes_gradient: bool = False
    scratch: tuple[float, float] = (0, 0)


Rule = Callable[[Any, Values], OpCost]


def cost_of(node: fx.Node, values: Values) -> OpCost:
    if not any(values.bytes_of_items(node)):
        return OpCost()
    if not tensor_inputs(node):
        return _streamed(node, values)
    return RULES.get(op_name(node), _unknown)(node, values)


def _streamed(node: fx.Node, values: Values, flops: float = 0, **others: Any) -> OpCost:
    """An op that reads each input once, and writes its result."""
    sizes = [values.bytes(source) for source in tensor_inputs(node)]
    moved = values.bytes(node) + sum(sizes)
    again = moved + sum(values.bytes(saved) for saved in others.get("saves", ()))
    return OpCost(Work(0, flops, moved, 0, 1), Work(0, 2 * flops, again, 0, 1), **others)


def _view(node: fx.Node, values: Values) -> OpCost:
    return OpCost(is_view=True, passes_gradient=True)


def _part(node: fx.Node, values: Values) -> OpCost:
    """Backward fills a whole tensor of zeros."""
    source = tensor_inputs(node)[0]
    if item_index(node) is not None or values.elements(node) == values.elements(source):
        return _view(node, values)
    if len(tensor_inputs(node)) > 1:
        return _saves_frozen(node, values)
    return OpCost(backward=Work(0, 0, values.bytes(source), 0, 1), is_view=True)


def _reshape(node: Any, values: Values) -> OpCost:
    if op_name(tensor_inputs(node)[0]) == "expand":
        return _streamed(node, values, passes_gradient=True)
    return _view(node, values)


def _cast(node: Any, values: Values) -> OpCost:
    is_same = next(types_in(tensor_inputs(node)[0])).dtype == type_of(node).dtype
    return _view(node, values) if is_same else _streamed(node, values)


def _sum(node: fx.Node, values: Values) -> OpCost:
    cost = _streamed(node, values, passes_gradient=True, is_view=op_name(node).endswith("_"))
    return cost._replace(backward=Work(0, 0, values.bytes(node), 0, 1))


def _saves_inputs(node: fx.Node, values: Values) -> OpCost:
    return _streamed(node, values, saves=tensor_inputs(node))


def _saves_result(node: fx.Node, values: Values) -> OpCost:
    return _streamed(node, values, saves=[node], is_view=op_name(node).endswith("_"))


def _saves_frozen(node: fx.Node, values: Values) -> OpCost:
    """Masks, indices and tables."""
    return _streamed(node, values, saves=[s for s in tensor_inputs(node) if not needs_gradient(s)])


def _factors(node: fx.Node) -> list[fx.Node]:
    """Each factor of a product is saved for the gradient of the other."""
    factors = [a for a in node.args if isinstance(a, fx.Node) and is_tensor(a)][-2:]
    pairs = zip(factors, factors[::-1], strict=True) if len(factors) == 2 else ()
    return [factor for factor, other in pairs if needs_gradient(other)]


def _product(node: fx.Node, values: Values) -> OpCost:
    return _streamed(node, values, saves=_factors(node), is_view=op_name(node).endswith("_"))


def _matmul(node: fx.Node, values: Values) -> OpCost:
    left = [a for a in node.args if isinstance(a, fx.Node) and is_tensor(a)][-2:]
    inner = values.shape(left[0])[-1] if left else 1
    return _streamed(node, values, 2 * values.elements(node) * inner, saves=_factors(node))


def _dropout(node: fx.Node, values: Values) -> OpCost:
    mask = values.elements(node) if values.on_gpu else values.bytes(node)
    return _streamed(node, values, extra=mask)


def _embedding(node: fx.Node, values: Values) -> OpCost:
    work = Work(0, 0, 2 * values.bytes(node), 0, 1)
    return OpCost(work, work)


def _cross_entropy(node: fx.Node, values: Values) -> OpCost:
    logits = values.bytes(tensor_inputs(node)[0])
    return _streamed(node, values, extra=logits, scratch=(0, logits))


def _attention(node: Any, values: Values) -> OpCost:
    query, key, value = (argument(node, *at) for at in enumerate(("query", "key", "value")))
    width = values.shape(query)[-1]
    scores = values.elements(query) / max(width, 1) * values.shape(key)[-2]
    flops = 2 * scores * (width + values.shape(value)[-1])
    mask, is_torchs = argument(node, 3, "attn_mask"), node.target is F.scaled_dot_product_attention
    drops = argument(node, 4, "dropout_p") if is_torchs else node.kwargs.get("dropout_p")
    if op_name(node) == "attention_with_factors" or (drops and not values.on_gpu):
        # Spelt out in fp32: the softmax, the dropped weights, and torch's own mask for them.
        wide = _FP32 * (values.elements(query) * 3 + scores * (3 if drops else 2))
        saves = [] if drops else [node.args[4]]
        cost = _streamed(node, values, flops, saves=saves, extra=wide)
        squares = Work(bytes_moved=12 * _FP32 * scores)
        return cost._replace(
            forward=total([cost.forward, squares]),
            backward=total([cost.backward, squares]),
            scratch=(2 * _FP32 * scores,) * 2,
        )
    # A mask is taken to be causal. Backward forms the scores again.
    is_causal = mask is not None or getattr(
        node.target, "is_causal", argument(node, 5, "is_causal")
    )
    log_sums = _FP32 * values.elements(query) / max(width, 1)
    flops /= 2 if is_causal else 1
    moved = sum(map(values.bytes, (query, key, value, node)))
    forward, backward = Work(0, flops, moved, 0, 1), Work(0, 2.5 * flops, 2 * moved, 0, 1)
    return OpCost(forward, backward, (query, key, value, node), log_sums)


def _linears(node: Any, values: Values) -> OpCost:
    """Experts too, for which a token counts once for each expert that it goes to."""
    op, (x, operands) = node.target, node.args[:2]
    sites = getattr(op, "sites", None) or (op.site,)
    is_row = sites[0].sharding is not None and sites[0].sharding.role == ROW
    tokens = math.prod(values.shape(x if is_row else node)[:-1])
    # Where tokens are split, a row keeps the projections of its own alone.
    projected = math.prod(values.shape(node)[:-1])
    routing = Routing(*node.args[3]) if sites[0].experts else Routing()
    if (indices := routing.sources or routing.slots) is not None:
        tokens = projected = values.shape(indices)[0]
    weights = adapters = ranks = largest = 0.0
    for site, (_, _, a, *_) in zip(sites, operands, strict=True):
        rows, cols, share = site.format.rows, site.format.cols, share_of(site, values.tp_rank)
        rows, cols = (rows, cols * share) if is_row else (rows * share, cols)
        rank = 0 if a is None else type_of(a).shape[-2]
        weights, largest = weights + rows * cols, max(largest, rows * cols)
        adapters, ranks = adapters + rank * (rows + cols), ranks + rank
    busy = max(1, min(sites[0].experts, tokens))
    dtype, moved = activation_dtype(op.compute_dtype), values.bytes(x) + values.bytes(node)
    rounded = 0 if type_of(x).dtype == dtype else values.elements(x) * dtype.itemsize
    through = weights if needs_gradient(x) else 0
    # Kernels pack one factor. A GPU may also decode a whole weight.
    scratch = dtype.itemsize * (tokens / busy * cols + (largest if values.on_gpu else 0))
    sums = _FP32 * tokens * (rows if is_row else cols) if isinstance(op, ShardedLinears) else 0
    keeps_x = ranks or needs_gradient(routing.weights)
    return OpCost(
        Work(2 * tokens * (weights + adapters), 0, moved, busy * weights, busy * len(sites)),
        Work(2 * tokens * (through + 2 * adapters), 0, moved, busy * through, busy * len(sites)),
        saves=[x] if keeps_x and not rounded else [],
        extra=_FP32 * projected * ranks + (rounded if keeps_x else 0),
        scratch=(scratch + (0 if keeps_x else rounded), max(scratch, sums)),
    )


def _head_loss(node: Any, values: Values) -> OpCost:
    """`dx` is summed in forward, so backward scans the classes only for a head that trains."""
    site, x = node.target.site, node.args[0]
    tokens, classes = values.number(labelled_tokens(node)), site.format.rows
    weights = classes * site.format.cols * share_of(site, values.tp_rank)
    rows = _FP32 * tokens * site.format.cols
    width = min(max(_LEAST_CHUNK_WIDTH, _LOGITS_IN_A_CHUNK // max(tokens, 1)), -(-classes // 4))
    chunks = classes / width
    scan = Work(2 * tokens * weights, 0, rows * chunks, weights, 3 * chunks)
    rescans = any(map(needs_gradient, node.args[1]))
    chunk = _FP32 * tokens * width
    return OpCost(
        total([scan] * (2 if needs_gradient(node) else 1)),
        total([scan] * 2) if rescans else Work(0, 0, 4 * rows + values.bytes(x), 0, 4),
        extra=rows * (2 if rescans else 1),
        scratch=(2.5 * rows + chunk, rows + (chunk if rescans else 0)),
    )


def _unknown(node: fx.Node, values: Values) -> OpCost:
    is_write = op_name(node).endswith("_")
    saves = [*tensor_inputs(node), node]
    return _streamed(node, values, _counted_flops(node, values), saves=saves, is_view=is_write)


def _counted_flops(node: Any, values: Values) -> float:
    """By torch's formulas, on meta tensors. 0 for an op that cannot run on them."""
    if not needs_gradient(node) or node.op != "call_function" or isinstance(node.target, Op):
        return 0
    from torch.utils.flop_counter import FlopCounterMode

    def stand_in(source: fx.Node) -> Any:
        if is_tensor(source):
            return torch.empty(values.shape(source), dtype=type_of(source).dtype, device="meta")
        return values.number(value_of(source))

    counter = FlopCounterMode(display=False)
    is_torch = op_name(node) and "lorapass" not in str(getattr(node.target, "__module__", ""))
    with contextlib.suppress(Exception), counter, torch.no_grad():
        if is_torch:  # A model's own function may have effects.
            args, kwargs = fx.map_arg((node.args, node.kwargs), stand_in)
            node.target(*args, **kwargs)
    return counter.get_total_flops()


def _each(names: Any, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


# Later entries win.
RULES: dict[str, Rule] = {
    **_each(POINTWISE | ACTIVATIONS, _saves_inputs),
    **_each("layer_norm rms_norm frozen_rms_norm gated_activation", _saves_inputs),
    **_each("relu relu_ sigmoid tanh exp sqrt rsqrt reciprocal softmax log_softmax", _saves_result),
    **_each("where masked_fill rotary index_select gather adapter_dropout", _saves_frozen),
    **_each("neg mean sum cumsum pad stack repeat_interleave repeat dropout_factors", _streamed),
    **_each(
        "split_tokens gather_tokens gather_features reduce_from_region adapted_norms", _streamed
    ),
    **_each("add sub rsub add_ sub_ clone cat", _sum),
    **_each("mul mul_ div_", _product),
    **_each("matmul bmm mm baddbmm addmm", _matmul),
    **_each(RESHAPES | {"contiguous"}, _reshape),
    **_each(PERMUTES | {"copy_to_region", "detach", "lazy_weight"}, _view),
    **_each("deferred through_logits rejoin", _view),
    **_each("getitem narrow select expand expand_as split chunk unbind take_shard", _part),
    **_each(CASTS, _cast),
    **_each(MATMUL_OPS, _linears),
    **_each("attention attention_with_factors", _attention),
    "dropout": _dropout,
    "embedding": _embedding,
    "cross_entropy": _cross_entropy,
    "head_loss": _head_loss,
}
