"""Any chain of elementwise functions and norms as one native op.

It reads each operand once and writes only the result. Backward is another such chain, which
computes again what it needs, so nothing is saved but operands.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.op import Op, broadcast, result_like
from lorapass.runtime.core.op_costs import OpCost, Rank
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.by_name import native_family
from lorapass.runtime.kernels.cpu.formulas import Assembly, Formulas
from lorapass.runtime.kernels.formula import Formula, gradients
from lorapass.runtime.memory.heap import new_buffer


class Part(NamedTuple):
    """`count` features of a tensor's last dim, `step` apart."""

    start: int
    step: int
    count: int  # type: ignore[assignment]

    @property
    def indices(self) -> range:
        return range(self.start, self.start + self.step * self.count, self.step)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[..., self.start : self.indices.stop : self.step]


class _Backward(NamedTuple):
    """It gives the gradients of the formula's inputs in `gives`, from the operands in `saves`."""

    assembly: Assembly
    gives: list[int]
    saves: list[int]


@dataclass(frozen=True)
class _FormulaOp(Op):
    """The formula's inputs are the operands, but that `parts`, if any, stand for the first."""

    kernel: str
    formula: Formula
    parts: tuple[Part, ...] = ()

    def describe(self) -> str:
        return f"{len(self.parts)} parts; {self.formula}" if self.parts else str(self.formula)

    def cost(self, call: Call, rank: Rank) -> OpCost:
        needs = tuple(each.requires_grad for each in call.inputs)
        saves = _backward(self, needs).saves if any(needs) else []
        return op_costs.streamed(call, saves=[call.inputs[operand] for operand in saves])

    def operand_of(self, number: int) -> int:
        """The operand that an input of the formula is, or is a part of."""
        return max(number - len(self.parts) + 1, 0) if self.parts else number

    def inputs_of(self, operands: Sequence[Any]) -> list[Any]:
        first, *others = operands
        if not self.parts:
            return [first, *others]
        return [*(first if first is None else part.of(first) for part in self.parts), *others]

    def _shape(self, call: Call) -> tuple[Any, ...]:
        first, *others = call.inputs
        if self.parts:
            first = first.but(shape=(*first.shape[:-1], self.parts[0].count))
        return broadcast([first, *others])


@dataclass(frozen=True)
class Elementwise(_FormulaOp):
    """A formula of each element by itself. Its first operand has the result's shape."""

    traits = Trait.POINTWISE

    def __call__(self, *inputs: Tensor) -> Tensor:
        floats = (x.dtype for x in inputs if x.ndim and x.is_floating_point())
        return _Formula.apply(self, functools.reduce(torch.promote_types, floats), *inputs)


@dataclass(frozen=True)
class OfParts(_FormulaOp):
    """A formula of equal `parts` that make up its first operand, such as a fused gate and up.

    The result has that operand's dtype. Backward writes the parts' gradients into one tensor.
    """

    traits = Trait.TOKENWISE | Trait.ANY_DTYPE

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Formula.apply(self, inputs[0].dtype, *inputs)

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, shape=self._shape(call))


@dataclass(frozen=True)
class Normalized(_FormulaOp):
    """A formula with norms in it, as `dtype`: a layer norm, or a gated or a grouped norm."""

    traits = Trait.TOKENWISE

    def __call__(self, *inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return _Formula.apply(self, dtype, *inputs)

    def result_type(self, call: Call) -> TensorType:
        return result_like(call, shape=self._shape(call), dtype=call.dtype)


class _Formula(torch.autograd.Function):
    """Their autograd node."""

    @staticmethod
    def forward(ctx: Any, op: _FormulaOp, dtype: torch.dtype, *operands: Tensor) -> Tensor:
        inputs = op.inputs_of(operands)
        result = new_buffer(inputs[0], inputs[0].shape, dtype, _strides_like(op, inputs[0]))
        native_family(Formulas, op.kernel).run(_forward(op.formula), inputs, [result])
        if any(needs := ctx.needs_input_grad[2:]):
            saves = _backward(op, needs).saves
            ctx.save_for_backward(*(x if at in saves else None for at, x in enumerate(operands)))
            ctx.op, ctx.types = op, [(x.shape, x.dtype) for x in operands]
            ctx.strides = () if op.parts else result.stride()
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, needs = ctx.op, ctx.needs_input_grad[2:]
        grads: list[Any] = [None] * len(needs)
        for at, (shape, dtype) in enumerate(ctx.types):
            if needs[at] and op.parts and not at:
                grads[at] = new_buffer(grad, shape, dtype)
            elif needs[at]:  # Autograd sums that of an operand that was broadcast.
                exact = dtype if shape == grad.shape else torch.float32
                grads[at] = new_buffer(grad, grad.shape, exact, ctx.strides)
        assembly, gives, _ = _backward(op, needs)
        targets = op.inputs_of(grads)
        native_family(Formulas, op.kernel).run(
            assembly, [*op.inputs_of(ctx.saved_tensors), grad], [targets[each] for each in gives]
        )
        return None, None, *grads


def _strides_like(op: _FormulaOp, x: Tensor) -> Sequence[int]:
    """As in torch, a result has its dims in the order in which `x` has them in memory."""
    if x.is_contiguous() or (isinstance(op, Normalized) and x.stride(-1) != 1):
        return ()
    return torch.empty_like(x, device="meta").stride()


_forward = functools.cache(Assembly)


@functools.cache
def _backward(op: _FormulaOp, needs: tuple[bool, ...]) -> _Backward:
    count = len(needs) + max(len(op.parts) - 1, 0)
    gives = [number for number in range(count) if needs[op.operand_of(number)]]
    formula = gradients(op.formula, gives, grad_input=count)
    saves = {op.operand_of(number) for number in formula.inputs if number < count}
    return _Backward(Assembly(formula), gives, sorted(saves))
