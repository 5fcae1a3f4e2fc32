"""Take what a model adds to its scores apart: into biases, and masks that hide keys."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.attention_mask import only_broadcasts
from lorapass.passes.attention.heads import HeadShapes, NotLiftedError
from lorapass.passes.attention.two_valued import TRIANGLES, TwoValues, is_mask_step
from lorapass.passes.ir.edit import call, cast
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import is_tensor, needs_gradient, tensor_inputs, type_of
from lorapass.runtime.core.op import broadcast
from lorapass.runtime.core.tensor_type import HALF_DTYPES, Shape, TensorType
from lorapass.runtime.core.traits import Trait

LOWEST = torch.finfo(torch.float32).min
# A score at or below this leaves a key no weight, beside any other that fp32 can tell apart.
HIDING = -1e4
# Below this, a score that is added in fp32 is lost in rounding.
_ABSORBING = -1e9
# A bias hides a key where it is at least this share of a hidden score.
_NEARLY = 0.9
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_DISJUNCTIONS = ("or", "logical_or", "bitwise_or")


class Bias(NamedTuple):
    """`factor * node`, added to scores whose leading dims are `batch`."""

    node: fx.Node
    batch: Shape
    factor: float = 1.0


class Hiding(NamedTuple):
    """Keys are seen where `base` is `seen`. The others' scores gain `score`, or become it.

    So do, only once, those that `inner` hides.
    """

    base: fx.Node
    seen: Any
    batch: Shape
    score: float
    overwrites: bool = False
    inner: "Hiding | None" = None


Term = Bias | Hiding


class Masking(NamedTuple):
    """All terms of an attention, as `LiftedAttention` and its `Scoring` take them."""

    mask: fx.Node | None
    bias: fx.Node | None
    hidden_score: float | None = None
    hidden_gradient: float = 1.0
    is_replaced: fx.Node | None = None


class Masks:
    """Finds the terms of one graph's attentions. Those that share a mask get the same node."""

    def __init__(self) -> None:
        self.values = TwoValues()
        self._built: dict[Any, fx.Node] = {}

    def added(self, node: Any, batch: Shape) -> list[Term]:
        """The terms of a tensor that is added to scores."""
        if self.values.constant(node) == 0:
            return []
        if not is_tensor(node):
            raise NotLiftedError("a number is added to its scores")
        parts = self._parts(node, batch)
        # Made under `no_grad`, it gives its trained parts no gradient.
        if parts and not needs_gradient(node) and any(map(_is_trained, parts)):
            parts = None
        return parts or [Bias(node, batch)]

    def overwriting(self, node: fx.Node, batch: Shape) -> tuple[Any, Hiding] | None:
        """If `node` hides some elements of another value by a selection: that value, and how."""
        if op_name(node) == "masked_fill":
            given = operands(node)
            choices = [(given.mask, False, given.x, given.value)]
        elif op_name(node) == "where" and len(node.args) == 3:
            first, second, other = node.args
            flags, kept = (second, first) if node.op == "call_method" else (first, second)
            choices = [(flags, True, kept, other), (flags, False, other, kept)]
        else:
            return None
        for flags, is_seen, kept, filling in choices:
            score, found = self.values.constant(filling), self.values.of(flags)
            if score is not None and score <= HIDING and found and found.base is not None:
                seen = found.base_where(is_seen)
                return kept, Hiding(found.base, seen, batch, _widened(score, node), True)
        return None

    def joined(self, terms: Sequence[Term], shapes: HeadShapes, has_sinks: bool) -> Masking:
        """The operands for these terms, which are in the order in which the model applies them."""
        hidings = [term for term in terms if isinstance(term, Hiding)]
        biases = [term for term in terms if isinstance(term, Bias)]
        score, gradient = None, 1.0
        # With a sink, that takes all the weight of a query that sees no key.
        if not has_sinks and any(hiding.score > -math.inf for hiding in hidings):
            if not _hides_alike(terms):
                return self._replayed(terms, shapes)
            score, gradient = (LOWEST, 0.0) if hidings[0].overwrites else (hidings[0].score, 1.0)
        mask = self._all([self._mask(hiding, shapes) for hiding in hidings], shapes)
        parts = [self._scaled(bias, shapes) for bias in biases]
        total = functools.reduce(functools.partial(_sum, shapes), parts) if parts else None
        return Masking(mask, total, score, gradient)

    def _replayed(self, terms: Sequence[Term], shapes: HeadShapes) -> Masking:
        """With a bias that is what the terms would make of scores that are all 0.

        Only that can tell apart the keys of a query that sees none.
        """
        highest = max(term.score for term in terms if isinstance(term, Hiding))
        total: Any = 0.0
        masks, untouched = [], []
        for term in terms:
            if isinstance(term, Bias):
                part = self._scaled(term, shapes)
                if may_hide(term):
                    part = _with_lowest_widened(part, shapes)
                    masks.append(_compared(shapes.before, "gt", part, _NEARLY * highest))
            else:
                masks.append(mask := self._mask(term, shapes))
                part = _selected(mask, total if term.overwrites else 0.0, term.score, shapes)
            if isinstance(term, Hiding) and term.overwrites:
                total = part
                untouched += masks[-1:] if term.score > -math.inf else []
            else:
                total = _sum(shapes, total, part) if is_tensor(total) else part
        batch, is_replaced = (shapes.rows, shapes.heads), None
        if (flags := self._all(untouched, shapes)) is not None:
            is_replaced = shapes.by_heads(_negated(shapes.before, flags), batch)
        bias = shapes.by_heads(total, batch)
        return Masking(self._all(masks, shapes), bias, 0.0, 1.0, is_replaced)

    def _parts(self, node: Any, batch: Shape) -> list[Term] | None:
        """Its terms, if one of them hides keys."""
        if (
            not is_tensor(node)
            or type_of(node).mutated
            or not type_of(node).dtype.is_floating_point
        ):
            return None
        if found := self.values.of(node):
            values = found.values.tolist()
            if found.base is None or max(values) != 0 or not min(values) <= HIDING:
                return None
            return [Hiding(found.base, found.base_where(0), batch, _widened(min(values), node))]
        if selected := self.overwriting(node, batch):
            return _filled(self.added(selected[0], batch), selected[1]._replace(overwrites=False))
        if has_trait(node, Trait.CAST) or only_broadcasts(node):
            return self._parts(tensor_inputs(node)[0], batch)
        is_sum = op_name(node) == "add" and len(node.args) == 2 and not node.kwargs
        if is_sum and any(self._parts(each, batch) for each in node.args):
            return [term for each in node.args for term in self.added(each, batch)]
        return None

    def _scaled(self, bias: Bias, shapes: HeadShapes) -> fx.Node:
        node = bias.node
        while op_name(node) == "expand" and not type_of(node).requires_grad:
            node = tensor_inputs(node)[0]
        node = shapes.by_heads(node, bias.batch)
        if bias.factor == 1:
            return node
        return shapes.combined(operator.mul, _in_floats(shapes.before, node), bias.factor)

    def _mask(self, hiding: Hiding, shapes: HeadShapes) -> fx.Node:
        key = hiding.base, hiding.seen, hiding.batch, shapes.rows
        if not self._has(key, shapes):
            mask = self._where(hiding.base, hiding.seen, shapes)
            shape = type_of(mask).shape
            is_by_heads = hiding.batch == (shapes.rows, shapes.heads)
            broadcasts = len(shape) <= 4 and all(size == 1 for size in shape[:-2])
            self._built[key] = (
                mask if is_by_heads or broadcasts else shapes.by_heads(mask, hiding.batch)
            )
        if hiding.inner is None:
            return self._built[key]
        return self._both(shapes, self._mask(hiding.inner, shapes), self._built[key])

    def _all(self, masks: Sequence[fx.Node], shapes: HeadShapes) -> fx.Node | None:
        return functools.reduce(functools.partial(self._both, shapes), masks) if masks else None

    def _both(self, shapes: HeadShapes, first: fx.Node, second: fx.Node) -> fx.Node:
        if not self._has(key := (first, second), shapes):
            self._built[key] = shapes.combined(operator.and_, first, second)
        return self._built[key]

    def _has(self, key: Any, shapes: HeadShapes) -> bool:
        """An attention that begins later may end earlier, and so before the other's mask."""
        return key in self._built and self._built[key] < shapes.before

    def _where(self, base: fx.Node, value: Any, shapes: HeadShapes) -> fx.Node:
        """Flags for `base == value`, in the terms from which ranges follow where that can be."""
        name = op_name(base)
        if name in TRIANGLES and self.values.constant(tensor_inputs(base)[0]):
            return _triangle(base, is_inside=bool(value), shapes=shapes)
        if type_of(base).dtype != torch.bool:
            return _compared(shapes.before, "eq", base, value)
        if value:
            return base
        is_binary = len(base.args) == 2 and not base.kwargs and is_tensor(base.args[0])
        if is_binary and name in _DISJUNCTIONS and all(map(self.values.of, base.args)):
            parts = (self._where(each, False, shapes) for each in base.args)  # type: ignore[arg-type]
            return self._both(shapes, *parts)
        if is_binary and name in _OPPOSITES and not any(map(_may_be_nan, tensor_inputs(base))):
            return _compared(shapes.before, _OPPOSITES[name], *base.args)
        return _negated(shapes.before, base)


def may_hide(bias: Bias) -> bool:
    """Whether it may be a mask in floats, such as `(1 - attention_mask) * -10000`."""
    node = bias.node
    while has_trait(node, Trait.CAST | Trait.MOVES_DATA):
        node = tensor_inputs(node)[0]
    is_of_batch = node.op == "placeholder" and not all(
        isinstance(size, int) for size in type_of(node).shape
    )
    return is_of_batch or _has_huge_number(bias.node, set())


def _has_huge_number(node: fx.Node, visited: set[fx.Node]) -> bool:
    """Whether one is, or may be, among what it is made of element by element."""
    if node in visited or not is_tensor(node) or not type_of(node).dtype.is_floating_point:
        return False
    visited.add(node)
    numbers = (
        each for each in (*node.args, *node.kwargs.values()) if isinstance(each, int | float)
    )
    if type_of(node).mutated or (is_mask_step(node) and any(abs(n) >= -HIDING for n in numbers)):
        return True
    is_seen_through = is_mask_step(node) or has_trait(node, Trait.MOVES_DATA)
    return is_seen_through and any(_has_huge_number(n, visited) for n in node.all_input_nodes)


def _is_trained(term: Term) -> bool:
    return isinstance(term, Bias) and needs_gradient(term.node)


def _is_lost_beside(term: Term, hiding: Hiding) -> bool:
    """Whether it is a bias that changes no hidden key's score, and has no gradient there."""
    if isinstance(term, Hiding) or type_of(term.node).requires_grad:
        return False
    return hiding.score <= _ABSORBING and not may_hide(term)


def _hides_alike(terms: Sequence[Term]) -> bool:
    """Whether the same befalls each hidden key, however often it is hidden."""
    hidings = [term for term in terms if isinstance(term, Hiding)]
    if any(isinstance(term, Bias) and may_hide(term) for term in terms):
        return False
    first = hidings[0]
    if not first.overwrites:
        return len(hidings) == 1
    return all(
        _is_lost_beside(term, first)
        if isinstance(term, Bias)
        else term.overwrites and term.score == first.score
        for term in terms[terms.index(first) :]
    )


def _filled(terms: list[Term], hiding: Hiding) -> list[Term] | None:
    """The terms of a tensor with these `terms` once `hiding` has filled it, if they are a sum."""
    if hiding.score == -math.inf or all(_is_lost_beside(term, hiding) for term in terms):
        return [*terms, hiding]
    inner = terms[0]
    if len(terms) == 1 and isinstance(inner, Hiding) and inner.score == hiding.score:
        return [hiding._replace(inner=inner)]
    return None


def _may_be_nan(node: fx.Node) -> bool:
    """Or to differ from what it is now, by the time that an attention reads it."""
    return type_of(node).dtype.is_floating_point or type_of(node).mutated


def _widened(score: float, node: fx.Node) -> float:
    """The lowest number of any float type stands for that of fp32, in which scores are formed."""
    dtype = type_of(node).dtype
    is_lowest = dtype.is_floating_point and score == torch.finfo(dtype).min
    return LOWEST if is_lowest or -math.inf < score < LOWEST else score


def _with_lowest_widened(bias: fx.Node, shapes: HeadShapes) -> fx.Node:
    """`_widened` for each element, so that it still ties with a mask of its own dtype."""
    if (dtype := type_of(bias).dtype) not in HALF_DTYPES:
        return bias
    is_higher = _compared(shapes.before, "ne", bias, torch.finfo(dtype).min)
    return _selected(is_higher, bias, LOWEST, shapes)


def _compared(before: fx.Node, relation: str, first: Any, second: Any) -> fx.Node:
    shape = broadcast([type_of(each) for each in (first, second) if is_tensor(each)])
    return call(before, getattr(operator, relation), (first, second), TensorType(shape, torch.bool))


def _triangle(node: fx.Node, is_inside: bool, shapes: HeadShapes) -> fx.Node:
    """What `tril` or `triu` keeps, or what it does not, as a comparison of positions."""
    diagonal = node.args[1] if len(node.args) > 1 else node.kwargs.get("diagonal", 0)
    *_, queries, keys = type_of(node).shape

    def positions(count: Any) -> fx.Node:
        result, options = TensorType((count,), torch.int64), {"device": node.meta.get("device")}
        return call(shapes.before, torch.arange, (shapes.built(count),), result, options)

    query = shapes.reshaped(
        shapes.combined(operator.add, positions(queries), diagonal), (queries, 1)
    )
    relation = "le" if op_name(node) == "tril" else "ge"
    return _compared(
        shapes.before, relation if is_inside else _OPPOSITES[relation], positions(keys), query
    )


def _negated(before: fx.Node, flags: fx.Node) -> fx.Node:
    return call(before, torch.logical_not, (flags,), type_of(flags).but())


def _in_floats(before: fx.Node, node: fx.Node) -> fx.Node:
    """In fp32 at least, as the scores are to which a model adds it."""
    return cast(before, node, torch.promote_types(type_of(node).dtype, torch.float32))


def _sum(shapes: HeadShapes, first: fx.Node, second: fx.Node) -> fx.Node:
    return shapes.combined(operator.add, _in_floats(shapes.before, first), second)


def _selected(mask: fx.Node, seen: Any, score: float, shapes: HeadShapes) -> fx.Node:
    """`where(mask, seen, score)`, for a tensor or a number `seen`."""
    result = TensorType(type_of(mask).shape, torch.float32)
    if is_tensor(seen):
        seen = _in_floats(shapes.before, seen)
        result = type_of(seen).but(shape=broadcast([result, type_of(seen)]))
    return call(shapes.before, torch.where, (mask, seen, score), result)
