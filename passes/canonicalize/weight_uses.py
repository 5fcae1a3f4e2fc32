"""Find the weight behind an operand of a product, past the transposes and casts on its way."""

from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import outlives_no_grad
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import is_tensor, is_unwritten, needs_gradient, type_of, value_of
from lorapass.passes.pattern import ANY, Match, capture, op, through
from lorapass.runtime.core.tensor_type import FLOAT_DTYPES
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.lowering.spellings import (
    TorchCall,
    WeightStep,
    WeightUse,
    is_choice,
    weight_step,
)


def torch_call(node: fx.Node) -> TorchCall:
    """A node as the spellings take it."""
    return TorchCall.named(op_name(node), node.args, node.kwargs)


def _is_weight(node: fx.Node) -> bool:
    return has_trait(node, Trait.WEIGHT) or type_of(node).is_parameter


def _step_of(node: Any) -> WeightStep | None:
    if not isinstance(node, fx.Node):
        return None
    return weight_step(torch_call(node), type_of(node).ndim if is_tensor(node) else 0)


def _keeps_values(node: fx.Node) -> bool:
    step = _step_of(node)
    is_float = type_of(node).dtype.is_floating_point
    return step is WeightStep.TRANSPOSE or (step is WeightStep.CONVERT and is_float)


def _is_stack(node: fx.Node) -> bool:
    shape = type_of(node).shape
    return len(shape) == 3 and all(isinstance(size, int) for size in shape) and min(shape[1:]) > 1


def _picks_experts(index: Any) -> bool:
    return is_choice(value_of(index)) and (is_unwritten(index) or not is_tensor(index))


_DERIVED = ANY.where(is_unwritten, lambda node: not _is_weight(node))
_STEP = _DERIVED.where(_keeps_values)
_WEIGHT = capture("weight", is_unwritten, _is_weight, lambda w: type_of(w).dtype in FLOAT_DTYPES)

_MATRIX = through(_STEP, _WEIGHT.where(lambda weight: type_of(weight).ndim == 2))
_STACK = through(_STEP, _WEIGHT.where(_is_stack))
_UNBOUND = op("unbind", _STACK, ...).where(lambda node: _step_of(node) is WeightStep.UNBIND)
_PICKED = op("getitem", _STACK | _UNBOUND, capture("picks", _picks_experts)).where(_DERIVED.match)
_EXPERTS = _STACK | through(_STEP, _PICKED)


def find_matrix(operand: Any, transposed: bool) -> WeightUse | None:
    """The 2-D weight behind an operand, which stands as `[in, out]` if `transposed`."""
    return _use(_MATRIX.match(operand), transposed)


def find_stack(operand: Any, transposed: bool) -> WeightUse | None:
    """The same for a stack of experts, of which the operand may have only some."""
    return _use(_EXPERTS.match(operand), transposed)


def _use(match: Match | None, transposed: bool) -> WeightUse | None:
    if match is None or (needs_gradient(match.weight) and any(map(outlives_no_grad, match.steps))):
        return None
    flips = sum(_step_of(step) is WeightStep.TRANSPOSE for step in match.steps)
    is_bound = has_trait(match.weight, Trait.WEIGHT)
    return WeightUse(match.weight, transposed != bool(flips % 2), match.get("picks"), is_bound)
