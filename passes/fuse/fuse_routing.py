"""Let the experts' op gather its tokens and sum its results, so that neither is formed."""

import functools
import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.analysis.aliasing import is_returned, outlives_no_grad
from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, is_unwritten, type_of
from lorapass.passes.pattern import Match, capture, one_of, op, switches_mode
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.ops.linear.lifted import lifted_expert_linear
from lorapass.runtime.ops.linear.lora_experts import Routing


def _routing(experts: fx.Node) -> Routing:
    return Routing(*operands(experts).routing)


def _is_sorted(experts: fx.Node) -> bool:
    return _routing(experts).ends is not None


def _gathers_rows(match: Match) -> bool:
    rows, matrix, indices = map(type_of, (match.rows, match.matrix, match.indices))
    fits = (matrix.ndim, indices.ndim, indices.dtype) == (2, 1, torch.int64)
    return fits and rows.requires_grad == matrix.requires_grad and not is_returned(match.rows)


def _sums_choices(match: Match) -> bool:
    shape, total = type_of(match.by_token).shape, match.root
    return (
        shape[2:] == type_of(match.experts).shape[1:]
        and type_of(match.weights).shape == (*shape[:2], 1)
        and type_of(total).ndim == 2
        and total.prev is match.weighted
        and (match.y is match.experts or _adds_each_experts_bias(match))
    )


def _adds_each_experts_bias(match: Match) -> bool:
    """Whether they are a frozen row for each expert, in the order of the sort that is undone."""
    biases, picks, y = map(type_of, (match.biases, match.picks, match.experts))
    fits = biases.shape[1:] == y.shape[1:] and (picks.shape, picks.dtype) == (
        y.shape[:1],
        torch.int64,
    )
    counts = (biases.shape[0], type_of(match.weights).shape[1])
    is_frozen = all(type(count) is int for count in counts) and not biases.requires_grad
    return (
        fits and is_frozen and is_unwritten(match.y) and match.sort in match.slots.all_input_nodes
    )


def _experts_can_wait(match: Match) -> bool:
    """Whether they would give the same if they ran in the sum's place."""
    are_unwritten = all(map(is_unwritten, match.experts.all_input_nodes))
    return are_unwritten and not switches_mode(match.experts, match.root)


_RESHAPES = {"view", "reshape"}

# experts(matrix[indices])
_ROWS = op("getitem", capture("matrix", is_unwritten), capture("indices", is_unwritten))
_GATHER = (
    op(lifted_expert_linear, ..., x=_ROWS.where(is_unwritten).named("rows"))
    .where(_is_sorted)
    .given(_gathers_rows)
)

# (empty_like(y).index_copy_(0, slots, y).view(tokens, k, -1) * weights).sum(1), where y may have
# had `biases[picks[slots]]` added
_EXPERTS = op(lifted_expert_linear, ...).where(_is_sorted).named("experts")
_SORTED_PICKS = op("getitem", op("sort", capture("picks", is_unwritten)).named("sort"), 0)
_BIASES = op("getitem", capture("biases", is_unwritten), _SORTED_PICKS.where(is_unwritten))
_BIASED = _EXPERTS.used_once() + _BIASES.where(is_unwritten)
_Y = (_EXPERTS | _BIASED).where(lambda y: len(y.users) == 2).named("y")
_ORDER = (op("argsort", ...) | op("getitem", op("sort", ...), 1)).where(is_unwritten)
_BLANK = op("empty_like", _Y, ...).used_once().named("blank")
_UNSORTED = op("index_copy_", _BLANK, 0, _ORDER.named("slots"), _Y).used_once().named("unsorted")
_BY_TOKEN = op(_RESHAPES, _UNSORTED, ...).used_once().named("by_token")
_WEIGHTED = (_BY_TOKEN * capture("weights", is_tensor)).used_once().named("weighted")
_WEIGHTED_SUM = (
    op("sum", _WEIGHTED, ..., dim=one_of(1, -2)).given(_sums_choices).given(_experts_can_wait)
)


@dataclass(frozen=True)
class FuseRouting:
    """Moves the gather before the experts, and the weighted sum after them, into their op.

    With `k` experts for each token, both would be `k` times the size of the residual stream.
    """

    name = "fuse-routing"

    def apply(self, program: Program) -> None:
        absorbed: set[fx.Node] = set()
        rules = [
            Rule(_GATHER, _absorb_gather, hazard=None),
            Rule(_WEIGHTED_SUM, functools.partial(_absorb_weighted_sum, absorbed), hazard=None),
        ]
        apply_rules(program, rules, self)
        erase_unused(program, also=absorbed.__contains__)


def _absorb_gather(match: Match) -> fx.Node:
    node, x = match.root, match.matrix
    operands(node).routing = tuple(_routing(node)._replace(sources=match.indices))
    operands(node).x = x
    # Where tokens are split, the router then shares the experts' all-gather.
    idle_view = op(_RESHAPES, x, ...).where(lambda view: type_of(view) == type_of(x))
    for user in list(x.users):
        if idle_view.match(user) and not is_returned(user) and not outlives_no_grad(user):
            replace(user, x)
    return node


def _absorb_weighted_sum(absorbed: set[fx.Node], match: Match) -> fx.Node:
    experts, total = operands(match.experts), match.root
    routing = tuple(_routing(match.experts)._replace(slots=match.slots, weights=match.weights))
    arguments = (experts.x, experts.weight, routing, experts.transposed, type_of(total).dtype)
    absorbed.update((match.experts, match.blank, match.unsorted))
    summed = call(total, lifted_expert_linear, arguments, type_of(total))
    if match.y is match.experts:
        return summed
    return call(total, operator.add, (summed, _weighted_biases(match)), type_of(total))


def _weighted_biases(match: Match) -> fx.Node:
    """Each token's weight for every expert, times the experts' biases, in fp32."""
    total, weights, count = match.root, type_of(match.weights), type_of(match.biases).shape[0]
    picks = type_of(match.picks).but(shape=weights.shape[:2])
    by_token = call(total, "reshape", (match.picks, -1, picks.shape[1]), picks)
    chosen = call(total, F.one_hot, (by_token, count), picks.but(shape=(*picks.shape, count)))
    terms = weights.but(shape=(*picks.shape, count), dtype=torch.float32)
    weighted = call(total, operator.mul, (chosen, cast(total, match.weights, terms.dtype)), terms)
    shares = call(total, "sum", (weighted, 1), terms.but(shape=(picks.shape[0], count)))
    result = terms.but(shape=type_of(total).shape)
    product = call(total, torch.matmul, (shares, cast(total, match.biases, terms.dtype)), result)
    return call(
        total, "to", (product, type_of(total).dtype), result.but(dtype=type_of(total).dtype)
    )
