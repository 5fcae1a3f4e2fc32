"""What each of torch's elementwise ops and norms is in a formula."""

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from lorapass.passes.analysis.slices import may_stop_gradient
from lorapass.passes.fuse.spellings.norms import is_frozen
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import type_of, value_of
from lorapass.passes.pattern import only_user
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.formula import Steps
from lorapass.runtime.ops.pointwise import FrozenRmsNorm, GatedActivation


class NoFormulaError(Exception):
    """Raised for an op, or an operand, that a formula cannot have."""


class Translation:
    """Writes nodes as `steps`. `position_of` gives the step for a tensor that one of them reads.

    `passed_over` collects the nodes that a node's steps stand for besides itself.
    """

    def __init__(self, steps: Steps, position_of: Callable[[fx.Node], int]) -> None:
        self._steps, self._position_of = steps, position_of
        self.passed_over: list[fx.Node] = []

    def of(self, node: fx.Node) -> int:
        """The position of the node's result."""
        add, affine, value = self._steps.add, self._steps.affine, self._value
        name, given = op_name(node), operands(node)
        if isinstance(node.target, GatedActivation):
            return add("multiply", add(node.target.activation, value(given.gate)), value(given.up))
        if _is_norm(node):
            return self._norm(node, given.x)
        if has_trait(node, Trait.RESHAPE):
            return self._grouped_norm(node)
        match name:
            case "add" | "sub" if given.alpha == 1 and len(node.args) < 3:  # Or a third is alpha.
                return self._sum(given.x, given.other, 1 if name == "add" else -1)
            case "mul":
                return self._product(given.x, given.other)
            case "div" if _is_number(given.other) and given.other and given.rounding_mode is None:
                return affine(value(given.x), 1 / given.other)
            case "neg":
                return affine(value(given.x), -1)
            case "square":
                return self._product(given.x, given.x)
            case "pow" if _is_number(given.exponent) and given.exponent in (2, 3):
                square = self._product(given.x, given.x)
                return square if given.exponent == 2 else add("multiply", square, value(given.x))
            case "clamp" | "clamp_min" | "clamp_max":
                low = _number(getattr(given, "min", None), -math.inf)
                high = _number(getattr(given, "max", None), math.inf)
                if low < high:
                    return add("clamp", value(given.x), constants=(low, high))
            case "relu" | "leaky_relu":
                slope = _number(getattr(given, "negative_slope", None), 0)
                return add("leaky_relu", value(given.x), constants=(slope,))
            case "sigmoid" | "tanh" | "expm1" | "silu":
                return add(name, value(given.x))
            case "softplus" if (given.beta, given.threshold) == (1, 20):
                return add("softplus", value(given.x))
            case "mish":
                return add("multiply", value(given.x), add("tanh", add("softplus", value(given.x))))
            case "gelu":
                return add("tanh_gelu" if given.approximate == "tanh" else "gelu", value(given.x))
            case "minimum":
                return add("minimum", value(given.x), value(given.other))
            case "maximum":
                negated = (affine(value(each), -1) for each in (given.x, given.other))
                return affine(add("minimum", *negated), -1)
            case "lt":
                return add("less", value(given.x), value(given.other))
            case "gt":
                return add("less", value(given.other), value(given.x))
            case "where" if node.op == "call_function" and len(node.args) == 3:
                return add("select", *map(value, node.args))
        raise NoFormulaError

    def _value(self, operand: Any) -> int:
        if isinstance(operand, fx.Node):
            return self._position_of(operand)
        if not _is_number(operand):
            raise NoFormulaError
        return self._steps.add("constant", constants=(operand,))

    def _sum(self, first: Any, second: Any, sign: int) -> int:
        if _is_number(second):
            return self._steps.affine(self._value(first), 1, sign * second)
        if _is_number(first):
            return self._steps.affine(self._value(second), sign, first)
        operation = "add" if sign > 0 else "subtract"
        return self._steps.add(operation, self._value(first), self._value(second))

    def _product(self, first: Any, second: Any) -> int:
        for factor, other in ((first, second), (second, first)):
            if _is_number(factor):
                return self._steps.affine(self._value(other), factor)
        return self._steps.add("multiply", self._value(first), self._value(second))

    def _norm(self, norm: fx.Node, x: fx.Node) -> int:
        """Of each stretch of `x` that is as wide as the norm's own input."""
        given, size = operands(norm), type_of(norm).shape[-1]
        if isinstance(norm.target, FrozenRmsNorm):
            epsilon, is_centered, bias = norm.target.epsilon, False, None
        else:
            epsilon, is_centered, bias = _number(given.eps, 1e-5), True, given.bias
            if value_of(given.normalized_shape) not in ((size,), [size]):
                raise NoFormulaError
        affine = [("multiply", given.weight), ("add", bias)]
        affine = [(operation, tensor) for operation, tensor in affine if tensor is not None]
        # torch's own norm sums a trained weight's gradient without forming its terms.
        fits = all(is_frozen(tensor) and x is given.x for _, tensor in affine)
        if not fits or type(size) is not int or not size:
            raise NoFormulaError
        result = self._steps.add("norm", self._value(x), constants=(epsilon, is_centered, size))
        for operation, tensor in affine:
            result = self._steps.add(operation, result, self._value(tensor))
        return result

    def _grouped_norm(self, node: fx.Node) -> int:
        """A norm between a reshape into groups and the one back."""
        norm = operands(node).x
        if not _is_norm(norm) or not has_trait(groups := operands(norm).x, Trait.RESHAPE):
            raise NoFormulaError
        x, size = operands(groups).x, type_of(norm).shape[-1]
        types = [type_of(each) for each in (x, groups, norm, node)]
        is_alike = len({(each.dtype, each.requires_grad, each.mutated) for each in types}) == 1
        is_private = only_user(groups) is norm and only_user(norm) is node
        width = types[0].shape[-1] if types[0].ndim else None
        is_divided = type(width) is int and type(size) is int and size and not width % size
        if not (is_alike and is_private and is_divided and types[0].shape == types[-1].shape):
            raise NoFormulaError
        if may_stop_gradient(groups, node):
            raise NoFormulaError
        self.passed_over += (groups, norm)
        return self._norm(norm, x)


def _is_norm(node: fx.Node) -> bool:
    return isinstance(node.target, FrozenRmsNorm) or op_name(node) == "layer_norm"


def _is_number(operand: Any) -> bool:
    return type(operand) in (int, float)


def _number(operand: Any, default: float) -> float:
    if operand is not None and not _is_number(operand):
        raise NoFormulaError
    return default if operand is None else operand
