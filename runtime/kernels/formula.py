"""Formulas: chains of elementwise functions and norms as plain data, and their gradients.

A formula is a sequence of steps, each of which names earlier ones by their positions:

    steps = Steps()
    gate, up = steps.add("input", constants=(0,)), steps.add("input", constants=(1,))
    result = steps.add("multiply", steps.add("gelu", gate), up)

| Operation | Is |
|---|---|
| `input<k>`, `constant<p>` | The k-th tensor, or a number |
| `add`, `subtract`, `multiply`, `minimum` | Of two values |
| `affine<p, q>` | `p x + q` |
| `less`, `select` | 1 or 0; the second value where the first is not 0, and else the third |
| `norm<epsilon, centered, size>` | An RMS norm of each `size` features, or centered a layer norm |
| `norm_gradient<...>` | The gradient of that norm's input, from it and the result's gradient |
| One of `FUNCTIONS` | As torch's. `clamp<low, high>` and `leaky_relu<slope>` have constants |
| `slope` | The derivative of the step that it names, which is one of `FUNCTIONS` |
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lorapass.runtime.core.subgradients import clamp_gradient_at_bound

FUNCTIONS = (
    *("clamp", "leaky_relu", "sigmoid", "tanh", "expm1", "silu", "gelu", "tanh_gelu", "softplus"),
)


class Step(NamedTuple):
    """One operation of a formula."""

    operation: str
    inputs: tuple[int, ...] = ()
    constants: tuple[float, ...] = ()


class Formula(NamedTuple):
    """Steps, and the positions of those whose values are its `results`."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        """The numbers of the tensors that it reads."""
        return [int(step.constants[0]) for step in self.steps if step.operation == "input"]

    @property
    def norms(self) -> list[Step]:
        return [step for step in self.steps if step.operation.startswith("norm")]

    def __str__(self) -> str:
        """Its operations in order, with no operands: a name for it, not a definition."""
        names = (_name_of(step) for step in self.steps)
        return " ".join(name for name in names if name not in ("input", "constant"))


def _name_of(step: Step) -> str:
    if step.operation == "norm":
        return "layer_norm" if step.constants[1] else "rms_norm"
    return step.operation


class Steps:
    """A formula in the making. Equal steps are one."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self._positions = {step: position for position, step in enumerate(steps)}

    def add(self, operation: str, *inputs: int, constants: Sequence[float] = ()) -> int:
        """The position of that step."""
        step = Step(operation, inputs, tuple(constants))
        return self._positions.setdefault(step, len(self._positions))

    def affine(self, x: int, factor: float, offset: float = 0) -> int:
        is_idle = (factor, offset) == (1, 0)
        return x if is_idle else self.add("affine", x, constants=(factor, offset))

    def formula(self, *results: int) -> Formula:
        """The steps that these results need."""
        steps, needed = list(self._positions), set(results)
        for position in reversed(range(len(steps))):
            if position in needed:
                needed.update(steps[position].inputs)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = (steps[old] for old in moved)
        renumbered = (step._replace(inputs=tuple(moved[i] for i in step.inputs)) for step in kept)
        return Formula(tuple(renumbered), tuple(moved[result] for result in results))


def gradients(formula: Formula, wanted: Collection[int], grad_input: int) -> Formula:
    """The formula of the gradients of the `wanted` inputs, given that of the one result.

    It reads that as the input `grad_input`, and computes again the values that it needs.
    """
    steps = Steps(formula.steps)
    grads = {formula.results[0]: steps.add("input", constants=(grad_input,))}
    for position, step in reversed(list(enumerate(formula.steps))):
        if position in grads:
            for source, term in _terms(steps, position, step, grads[position]):
                grads[source] = steps.add("add", grads[source], term) if source in grads else term
    inputs = (steps.add("input", constants=(number,)) for number in wanted)
    zero = steps.add("constant", constants=(0,))
    return steps.formula(*(grads.get(position, zero) for position in inputs))


def _terms(steps: Steps, position: int, step: Step, grad: int) -> Iterator[tuple[int, int]]:
    """For each input of a step, its term of that input's gradient.

    As in torch, what is cut off gets 0 even from an infinite gradient, such as that of `sqrt(0)`.
    """
    add, inputs = steps.add, step.inputs
    zero = add("constant", constants=(0,))
    match step.operation:
        case "add" | "subtract":
            yield inputs[0], grad
            yield inputs[1], steps.affine(grad, 1 if step.operation == "add" else -1)
        case "multiply":
            yield inputs[0], add("multiply", grad, inputs[1])
            yield inputs[1], add("multiply", grad, inputs[0])
        case "affine":
            yield inputs[0], steps.affine(grad, step.constants[0])
        case "minimum":  # As in torch, equal values get a half each.
            for own, other in (inputs, inputs[::-1]):
                share = add("select", add("less", own, other), grad, steps.affine(grad, 0.5))
                yield own, add("select", add("less", other, own), zero, share)
        case "select":
            yield inputs[1], add("select", inputs[0], grad, zero)
            yield inputs[2], add("select", inputs[0], zero, grad)
        case "norm":
            yield inputs[0], add("norm_gradient", inputs[0], grad, constants=step.constants)
        case "clamp" if not clamp_gradient_at_bound():
            x, (low, high) = inputs[0], step.constants
            if math.isfinite(low):
                grad = add("select", add("less", add("constant", constants=(low,)), x), grad, zero)
            if math.isfinite(high):
                grad = add("select", add("less", x, add("constant", constants=(high,))), grad, zero)
            yield x, grad
        case "clamp" | "leaky_relu" if step.operation == "clamp" or not step.constants[0]:
            yield inputs[0], add("select", add("slope", position), grad, zero)
        case function if function in FUNCTIONS:
            yield inputs[0], add("multiply", grad, add("slope", position))
