"""Find the parts of an attention: around a softmax, or in a call of torch's own."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import is_returned
from lorapass.passes.analysis.kernel_operands import is_last_dim
from lorapass.passes.attention.heads import NotLiftedError, source_behind
from lorapass.passes.attention.masks import Hiding, Masks, Term
from lorapass.passes.attention.products import (
    PRODUCT,
    Factor,
    factors_of,
    is_between_products,
    queries_and_keys,
    values_of,
)
from lorapass.passes.attention.scores import QueryFactor, Scores, Sinks, only_respells
from lorapass.passes.ir.dims import WHOLE_DIM, spelt_out
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name, switches_gradients
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in
from lorapass.passes.pattern import Match, capture, only_user, op, through
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait

# What may stand between a product and a softmax, if that is to be called attention at all.
_BETWEEN = Trait.ELEMENTWISE | Trait.MOVES_DATA | Trait.IN_PLACE
_MOST_STEPS, _MOST_LATER_STEPS = 16, 8
# A bias can come from a product too, and only trying tells which product is that of the keys.
_MOST_PATHS = 4
_IN_PARTS = "its scores or weights pass through ops that are no part of plain attention"

_TOTAL = op("logsumexp", x=capture("scores"), dim=capture("dim"), keepdim=capture("keeps_dim"))
_DIFFERENCE = (_TOTAL.named("total") - capture("sinks", is_tensor)).named("difference")
_SHARE = op("sigmoid", through(op(Trait.CAST, ...), _DIFFERENCE))
_RESCALED = capture("result") * through(op(Trait.CAST | Trait.RESHAPE, ...), _SHARE).named("share")


@dataclass
class Spelling:
    """An attention as the model wrote it.

    `root` gives its result, whose dims are at `order` in `[*batch, queries, features]`. `batches`
    are the leading dims that the scores have on their way: the first is that of the query and the
    key, and the last that of the value. `steps` are the nodes before `root` that it replaces.
    """

    root: fx.Node
    query: Factor
    key: Factor
    value: Factor
    order: Sequence[int]
    batches: Sequence[Shape]
    scale: Any
    terms: Sequence[Term]
    is_causal: bool = False
    soft_cap: float | None = None
    query_factors: Sequence[QueryFactor] = ()
    sinks: Sinks | None = None
    gradient_at_lowest: float = 1.0
    dropout: float = 0.0
    draws_at: fx.Node | None = None
    steps: Sequence[fx.Node] = ()

    @property
    def rows_and_heads(self) -> tuple[Any, Any]:
        """As the model tells them apart, if it does so anywhere near."""
        flat, batches, node = self.batches[0], list(self.batches), self.query.node
        source: fx.Node | None = node
        while source is not None and (source := source_behind(source, Trait.RESHAPE)):
            if type_of(source).shape[-2:] == type_of(node).shape[-2:]:
                batches.append(type_of(source).shape[:-2])
        whole = (each for each in batches if len(each) > 1 and math.prod(each) == math.prod(flat))
        batch = next(whole, (*flat, 1))
        return batch[0], math.prod(batch[1:])


def around_softmax(softmax: fx.Node, masks: Masks) -> Spelling | None:
    """The attention whose weights `softmax` gives. None if it is some other softmax."""
    weights = _path_to_values(softmax, _MOST_LATER_STEPS)
    paths = list(itertools.islice(_paths_from_products(operands(softmax).x, set()), _MOST_PATHS))
    if weights is None or not paths:
        if is_between_products(softmax):
            raise NotLiftedError(_IN_PARTS)
        return None
    for path in paths[:-1]:
        try:
            return _interpreted(path, weights, masks)
        except NotLiftedError:
            continue
    return _interpreted(paths[-1], weights, masks)


def of_torchs_attention(node: fx.Node, masks: Masks) -> Spelling | None:
    """None for a call that can be lowered as it is, or not at all."""
    given, result = operands(node), type_of(node)
    mask, batch, inputs = given.mask, result.shape[:-2], (given.query, given.key, given.value)
    is_additive = mask is not None and type_of(mask).dtype != torch.bool
    if not is_additive and given.dropout_p == 0 and all(type_of(t).ndim == 4 for t in inputs):
        return None
    is_grouped = given.enable_gqa and any(type_of(each).ndim != 4 for each in inputs)
    if not isinstance(given.is_causal, bool) or (given.is_causal and mask) or is_grouped:
        return None
    terms = masks.added(mask, batch) if is_additive else []
    if mask is not None and not is_additive:
        terms.append(Hiding(mask, True, batch, -math.inf))
    query, key, value = (Factor(each, tuple(range(type_of(each).ndim))) for each in inputs)
    _check_unchanged([node])
    return Spelling(
        node, query, key, value, range(result.ndim), [batch], given.scale, terms, given.is_causal,
        dropout=_probability(given.dropout_p), draws_at=node,
    )  # fmt: skip


def _paths_from_products(
    node: Any, visited: set[fx.Node], steps: int = _MOST_STEPS
) -> Iterator[list[fx.Node]]:
    """The ways from a product to `node`, each with both."""
    if not is_tensor(node) or node in visited or not type_of(node).dtype.is_floating_point:
        return
    visited.add(node)
    if has_trait(node, PRODUCT):
        yield [node]
    elif steps and has_trait(node, _BETWEEN):
        for source in tensor_inputs(node):
            yield from ([*path, node] for path in _paths_from_products(source, visited, steps - 1))


def _path_to_values(node: fx.Node, steps: int) -> list[fx.Node] | None:
    """A way from `node` to a product that has it as a factor, with both."""
    for user in filter(is_tensor, node.users):
        if has_trait(user, PRODUCT) and node in factors_of(user):
            return [node, user]
        if steps and has_trait(user, _BETWEEN) and (rest := _path_to_values(user, steps - 1)):
            return [node, *rest]
    return None


def _interpreted(path: list[fx.Node], weights: list[fx.Node], masks: Masks) -> Spelling:
    product, softmax, root = path[0], weights[0], weights[-1]
    _check_unchanged([*path, *weights])
    if op_name(softmax) != "softmax":
        raise NotLiftedError(f"its weights come from {op_name(softmax)}")
    if not is_last_dim(operands(softmax).dim, softmax):
        raise NotLiftedError("its softmax is not over the last dim")
    query, key = queries_and_keys(product)
    scores = Scores(product, masks)
    for source, step in itertools.pairwise(path):
        scores.follow(step, source)
    dropout = _dropout_among(weights[:-1], scores.sinks)
    value, order = values_of(root, weights[-2])
    steps = [*path, *scores.helpers, *weights[:-1]]
    is_as_formed = scores.sinks is None and not scores.helpers
    if is_as_formed and (found := _rescaled_for_sinks(root, path[-1], order)):
        _check_unchanged(sorted(found.steps))
        root, scores.sinks = found.root, _sinks_in(found)
        steps += [step for step in (weights[-1], *found.steps) if step is not root]
    # Such as `full_like(scores, -inf)`, which goes with the mask that it is for.
    fillings = [u for step in path for u in step.users if masks.values.constant(u) is not None]
    _check_private(steps, root, fillings)
    batches = [type_of(step).shape[:-2] for step in (*path, *weights[:-1])]
    if tuple(type_of(root).shape[order.index(dim)] for dim in range(len(order) - 2)) != batches[-1]:
        raise NotLiftedError("its weights serve several sets of values")
    return Spelling(
        root, query, key, value, order, batches, scores.scale, scores.terms,
        soft_cap=scores.soft_cap, query_factors=scores.query_factors, sinks=scores.sinks,
        gradient_at_lowest=scores.gradient_at_lowest, steps=steps, draws_at=dropout,
        dropout=0.0 if dropout is None else _probability(operands(dropout).p),
    )  # fmt: skip


def _rescaled_for_sinks(result: fx.Node, scores: fx.Node, order: Sequence[int]) -> Match | None:
    """The match of `result * sigmoid(logsumexp(scores) - sinks)`, which is attention with sinks."""
    found = _RESCALED.match(only_user(result))
    if not found or found.result is not result or found.scores is not scores:
        return None
    rows = (*type_of(scores).shape[:-1], 1)
    fits = type_of(found.share).shape == rows and type_of(found.root).shape == type_of(result).shape
    is_by_query = type_of(found.difference).shape == type_of(found.total).shape
    is_plain = list(order) == sorted(order) and is_last_dim(found.dim, scores)
    return found if fits and is_by_query and is_plain else None


def _sinks_in(found: Match) -> Sinks:
    shape = type_of(found.sinks).shape + (() if found.keeps_dim else (1,))
    return Sinks(found.sinks, shape, type_of(found.scores).shape[:-2])


def _dropout_among(weights: list[fx.Node], sinks: Sinks | None) -> fx.Node | None:
    """Check the steps from the softmax on, and give the one that drops weights out, if any."""
    dropout = None
    for source, step in itertools.pairwise(weights):
        is_dropout = op_name(step) == "dropout" and operands(step).training is True
        if sinks is not None and _cuts_off(step, sinks):
            sinks = None
        elif is_dropout and sinks is None and dropout is None:
            dropout = step
        elif not only_respells(step, source):
            raise NotLiftedError(f"{op_name(step) or step.name} changes its weights")
    if sinks is not None:
        raise NotLiftedError("its scores are joined with others")
    return dropout


def _cuts_off(step: fx.Node, sinks: Sinks) -> bool:
    """Whether it takes all weights but the sinks'."""
    if not has_trait(step, Trait.INDEX):
        return False
    given, ndim = operands(step), type_of(step).ndim
    *leading, last = spelt_out(given.index, type_of(given.x).ndim) or [None]
    if leading != [WHOLE_DIM] * (ndim - 1) or not isinstance(last, slice) or last.step is not None:
        return False
    is_one_less = type_of(step).shape[-1] + 1 == type_of(given.x).shape[-1]
    return is_one_less and last.start in ((1,) if sinks.is_first else (None, 0))


def _probability(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise NotLiftedError("its dropout drops everything, or is known only at run time")
    return float(value)


def _check_unchanged(steps: Sequence[fx.Node]) -> None:
    tensors = (each for step in steps for each in (step, *step.all_input_nodes))
    if any(tensor_type.mutated for each in tensors for tensor_type in types_in(each)):
        raise NotLiftedError("one of its tensors is changed in place")
    node = steps[0]
    while node is not steps[-1]:
        if switches_gradients(node):
            raise NotLiftedError("the gradient mode changes between its steps")
        node = node.next


def _check_private(steps: Sequence[fx.Node], root: fx.Node, others: Sequence[fx.Node]) -> None:
    """Nothing else may read scores or weights."""
    inside = {*steps, root, *others}
    for step in steps:
        if outsiders := [user for user in step.users if user not in inside]:
            if any(map(is_returned, (step, *outsiders))):
                raise NotLiftedError("the model returns its weights or scores")
            reader = op_name(outsiders[0]) or outsiders[0].name
            raise NotLiftedError(f"{reader} reads its weights or scores too")
