"""What the steps from the product of queries and keys to the softmax add up to."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass
from lorapass.passes.analysis.kernel_operands import is_last_dim
from lorapass.passes.attention.heads import NotLiftedError
from lorapass.passes.attention.masks import HIDING, LOWEST, Bias, Hiding, Masks, Term, may_hide
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.passes.pattern import capture, op, through
from lorapass.runtime.core.subgradients import clamp_gradient_at_bound
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait

_SCORES, _DIM = capture("scores"), capture("dim")
_MAX = op("max", ..., x=_SCORES, dim=_DIM, keepdim=True)
_PEAK = through(
    op("detach", ...),
    op("amax", ..., x=_SCORES, dim=_DIM, keepdim=True)
    | op("getitem", _MAX, 0)
    | op("values", _MAX, ...),
)


class QueryFactor(NamedTuple):
    """A value that multiplies or divides all scores of a query alike."""

    function: Callable[[Any, Any], Any]
    value: Any
    batch: Shape


class Sinks(NamedTuple):
    """One more score for each query: `node`, seen as `shape`. It may come before the keys'."""

    node: fx.Node
    shape: Shape
    batch: Shape
    is_first: bool = False


class Scores:
    """The scores so far: `soft_cap * tanh(scale * q.k / soft_cap)` and then the `terms`.

    `helpers` are the nodes beside the steps that read scores and go with them. They find the
    maximum that is subtracted, which only a softmax does not notice.
    """

    def __init__(self, product: fx.Node, masks: Masks) -> None:
        self.scale = 1.0
        self.soft_cap: float | None = None
        self.query_factors: list[QueryFactor] = []
        self.terms: list[Term] = []
        self.sinks: Sinks | None = None
        self.gradient_at_lowest = 1.0
        self.helpers: list[fx.Node] = []
        self._masks = masks
        if op_name(product) == "baddbmm":
            given = operands(product)
            if self._number(given.beta):
                self.terms = masks.added(given.bias, type_of(product).shape[:-2])
                self._multiply(self._number(given.beta))
            self.scale = self._number(given.alpha)

    def follow(self, step: fx.Node, scores: fx.Node) -> None:
        """Take in an op on the `scores` so far."""
        name, shape = op_name(step), type_of(step).shape
        if only_respells(step, scores) or (name == "sub" and self._subtracts_peak(step, scores)):
            return
        if self.sinks is not None:
            raise NotLiftedError(f"{name} changes its scores after a sink has joined them")
        if self.gradient_at_lowest != 1:
            raise NotLiftedError(f"{name} changes its scores after they are kept finite")
        if self.helpers and name in ("cat", "tanh"):
            raise NotLiftedError(f"{name} takes its scores after their maximum is subtracted")
        if name == "cat":
            return self._join_sinks(step, scores)
        others: list[Any] = [each for each in step.args if each is not scores]
        is_binary = len(step.args) == 2 and len(others) == 1 and not step.kwargs
        if shape != type_of(scores).shape:
            raise NotLiftedError(f"{name} rearranges its scores")
        if name == "tanh" and self.soft_cap is None and not self.terms:
            self.soft_cap = 1.0
        elif is_binary and (name == "mul" or (name == "div" and step.args[0] is scores)):
            self._scale_by(others[0], operator.mul if name == "mul" else operator.truediv, shape)
        elif is_binary and name == "add":
            self.terms += self._masks.added(others[0], shape[:-2])
        elif is_binary and name == "sub" and step.args[0] is scores and is_tensor(others[0]):
            self.terms.append(Bias(others[0], shape[:-2], -1.0))
        elif (found := self._masks.overwriting(step, shape[:-2])) and found[0] is scores:
            self.terms.append(found[1])
        elif not self._keeps_finite(step, others):
            raise NotLiftedError(f"{name or step.name} changes its scores in another way")

    def _number(self, value: Any) -> float:
        if (number := self._masks.values.constant(value)) is None:
            raise NotLiftedError("its scale is known only at run time")
        return number

    def _scale_by(self, value: Any, function: Callable[[Any, Any], Any], shape: Shape) -> None:
        if (number := self._masks.values.constant(value)) is not None and 0 < number < math.inf:
            return self._multiply(function(1.0, number))
        varies_by_key = is_tensor(value) and type_of(value).shape[-1:] not in ((), (1,))
        if varies_by_key or self.terms or self.soft_cap is not None:
            raise NotLiftedError("its scores are multiplied by more than a scale for each query")
        self.query_factors.append(QueryFactor(function, value, shape[:-2]))

    def _multiply(self, factor: float) -> None:
        if factor == 1:
            return
        if any(isinstance(t, Hiding) and not _still_hides(t.score, factor) for t in self.terms):
            raise NotLiftedError("its mask is scaled along with its scores")
        self.scale *= factor
        if self.soft_cap is not None:
            self.soft_cap *= factor
        self.terms = [
            term._replace(factor=term.factor * factor)
            if isinstance(term, Bias)
            else term._replace(score=term.score * factor)
            for term in self.terms
        ]

    def _subtracts_peak(self, step: fx.Node, scores: fx.Node) -> bool:
        """Whether it is `scores - max(scores)`, which softmax does not notice."""
        found = _PEAK.match(step.args[-1])
        if not found or found.scores is not scores or not is_last_dim(found.dim, scores):
            return False
        self.helpers += [*found.steps, *(u for s in found.steps for u in s.users if not u.users)]
        return step.args[0] is scores and not step.kwargs

    def _join_sinks(self, step: fx.Node, scores: fx.Node) -> None:
        parts, dim = list(operands(step).parts), operands(step).dim
        others = [part for part in parts if part is not scores]
        is_one_more = len(parts) == 2 and len(others) == 1 and type_of(others[0]).shape[-1] == 1
        if not is_one_more or not is_last_dim(dim, step):
            raise NotLiftedError("its scores are joined with others")
        node = others[0]
        while has_trait(node, Trait.EXPAND | Trait.CAST) and can_bypass(node):
            node = tensor_inputs(node)[0]
        self.sinks = Sinks(
            node, type_of(node).shape, type_of(step).shape[:-2], parts[0] is not scores
        )

    def _keeps_finite(self, step: fx.Node, others: list[Any]) -> bool:
        """Whether it only raises minus infinity to the lowest number, after one mask at most."""
        name, hidings = op_name(step), [term for term in self.terms if isinstance(term, Hiding)]
        if name == "maximum" and others:
            bound = others[0]
        elif name == "clamp_min" or (name == "clamp" and operands(step).max is None):
            bound = operands(step).min
        else:
            return False
        if self._masks.values.constant(bound) != torch.finfo(type_of(step).dtype).min:
            return False
        if any(isinstance(term, Bias) and may_hide(term) for term in self.terms):
            return False
        if hidings and hidings[0].score == LOWEST:
            # At a tie, each operand of a maximum gets half.
            is_clamp = name != "maximum"
            self.gradient_at_lowest = clamp_gradient_at_bound(is_tensor(bound)) if is_clamp else 0.5
        return len(hidings) <= 1 and all(hiding.score >= LOWEST for hiding in hidings)


def only_respells(step: fx.Node, source: fx.Node) -> bool:
    """Whether it only casts or copies the scores or weights `source`, or regroups their batch."""
    before, after = type_of(source), type_of(step)
    is_copy = has_trait(step, Trait.CAST | Trait.RESHAPE) or op_name(step) in (
        "contiguous",
        "clone",
    )
    is_bit_cast = has_trait(step, Trait.RESHAPE) and before.dtype != after.dtype
    is_same = before.shape[-2:] == after.shape[-2:] and after.dtype.is_floating_point
    return is_copy and is_same and not is_bit_cast and tensor_inputs(step)[0] is source


def _still_hides(score: float, factor: float) -> bool:
    return (factor > 0 and score == -math.inf) or LOWEST <= score * factor <= HIDING
