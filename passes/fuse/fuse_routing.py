"""Let the experts' op gather its tokens and sum its results, so that neither is formed."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import is_returned
from lorapass.passes.ir.edit import call, erase_unused, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pattern import Match, capture, one_of, op, switches_mode
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.ops.linear.lifted import lifted_expert_linear
from lorapass.runtime.ops.linear.lora_experts import Routing


def _routing(experts: fx.Node) -> Routing:
    return Routing(*operands(experts).routing)


def _is_sorted(experts: fx.Node) -> bool:
    return _routing(experts).ends is not None


def _is_unwritten(node: Any) -> bool:
    return is_tensor(node) and not type_of(node).mutated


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
    )


def _experts_can_wait(match: Match) -> bool:
    """Whether they would give the same if they ran in the sum's place."""
    is_unwritten = all(map(_is_unwritten, match.experts.all_input_nodes))
    return is_unwritten and not switches_mode(match.experts, match.root)


_RESHAPES = {"view", "reshape"}

# experts(matrix[indices])
_ROWS = op("getitem", capture("matrix", _is_unwritten), capture("indices", _is_unwritten))
_GATHER = (
    op(lifted_expert_linear, ..., x=_ROWS.where(_is_unwritten).named("rows"))
    .where(_is_sorted)
    .given(_gathers_rows)
)

# (empty_like(y).index_copy_(0, slots, y).view(tokens, k, -1) * weights).sum(1)
_Y = op(lifted_expert_linear, ...).where(_is_sorted, lambda y: len(y.users) == 2).named("experts")
_ORDER = (op("argsort", ...) | op("getitem", op("sort", ...), 1)).where(_is_unwritten)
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
        if idle_view.match(user) and not is_returned(user):
            replace(user, x)
    return node


def _absorb_weighted_sum(absorbed: set[fx.Node], match: Match) -> fx.Node:
    experts, total = operands(match.experts), match.root
    routing = tuple(_routing(match.experts)._replace(slots=match.slots, weights=match.weights))
    arguments = (experts.x, experts.weight, routing, experts.transposed, type_of(total).dtype)
    absorbed.update((match.experts, match.blank, match.unsorted))
    return call(total, lifted_expert_linear, arguments, type_of(total))
