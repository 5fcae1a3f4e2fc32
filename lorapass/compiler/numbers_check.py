"""The check that no pass changes a graph's results or gradients by more than rounding does."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorapass.compiler.executable import Executable
from lorapass.compiler.graph_outcome import Outcome, outcome_of
from lorapass.errors import PassError
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import types_in
from lorapass.runtime.core.traits import Trait
from lorapass.utils.text import one_line

# In fp32 and below it: the least tolerances for a result and for a gradient, and one rounding.
_FP32, _HALF = (1e-4, 2e-3, 2.0**-23), (1e-2, 5e-2, 2.0**-8)
# Two roundings of one computation do not err equally.
_MARGIN = 3
# A gradient this much smaller than the median one is mostly rounding.
_NEGLIGIBLE = 1e-2


class NumbersCheck:
    """Runs each graph as every pass has left it, on the inputs of its first call.

    `fault` names the first pass that changed the numbers, and `passes` has all that were checked.
    A fault does not stop the check, since other ranks may not have seen it.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        self.passes: set[str] = set()
        self._graphs: list[tuple[str, Program]] = []

    def observe(self, name: str, program: Program) -> None:
        """Keep the graph after the pass `name`."""
        self._graphs.append((name, program.copy()))

    def before_first_call(self, function: Executable) -> Executable:
        """The `function` that has just been compiled, which first checks what was observed."""
        graphs, self._graphs = self._graphs, []

        def run(*inputs: Any) -> Any:
            if graphs:
                self._compare(graphs, inputs)
                graphs.clear()
            results = function(*inputs)
            self._graphs.clear()  # The last passes have run again, for a variant of this graph.
            return results

        return run

    def _compare(self, graphs: Sequence[tuple[str, Program]], inputs: Sequence[Any]) -> None:
        before, tolerances = outcome_of(graphs[0][1], inputs), {}
        for (_, old), (name, new) in itertools.pairwise(graphs):
            is_half = _rounds_to_half(old) or _rounds_to_half(new)
            if is_half not in tolerances:
                tolerances[is_half] = _tolerances(old, inputs, before, is_half)
            try:
                after = outcome_of(new, inputs)
            except Exception as error:
                cause = f"{type(error).__name__}: {one_line(error)}"
                raise PassError(self.fault or f"after {name}: it does not run: {cause}") from error
            for errors, tolerance in zip(_errors(after, before), tolerances[is_half], strict=True):
                where = max(errors, key=errors.__getitem__, default=None)
                if self.fault is None and where is not None and errors[where] > tolerance:
                    self.fault = (
                        f"after {name}: {where} changes by {errors[where]:.1e} of its norm, "
                        f"where rounding explains {tolerance:.1e}"
                    )
            self.passes.add(name)
            before = after


def _rounds_to_half(program: Program) -> bool:
    """Whether its matmuls, or some of its activations, have less precision than fp32."""
    computed = (
        node
        for node in program.nodes
        if node.op.startswith("call") and not has_trait(node, Trait.WEIGHT)
    )
    dtypes = {each.dtype for node in computed for each in types_in(node) if each.requires_grad}
    return any(dtype.itemsize < 4 for dtype in (program.target.compute_dtype, *dtypes))


def _tolerances(
    program: Program, inputs: Sequence[Any], outcome: Outcome, is_half: bool
) -> list[float]:
    """For results and for gradients. They are wider for a graph that magnifies rounding errors."""
    *least, rounding = _HALF if is_half else _FP32
    tolerances = []
    for floor, errors in zip(
        least, _errors(outcome_of(program, inputs, rounding), outcome), strict=True
    ):
        worst = max(filter(math.isfinite, errors.values()), default=0)
        tolerances.append(max(floor, _MARGIN * worst))
    return tolerances


def _errors(found: Outcome, expected: Outcome) -> tuple[dict[str, float], dict[str, float]]:
    """The relative errors of the results, and those of the gradients."""
    norms = [float(each.norm()) for each in expected.gradients.values()]
    least = _NEGLIGIBLE * statistics.median([norm for norm in norms if 0 < norm < math.inf] or [0])
    gradients = _relative_errors(found.gradients, expected.gradients, least)
    return (
        _relative_errors(found.results, expected.results, 0),
        {f"the gradient of {name}": error for name, error in gradients.items()},
    )


def _relative_errors(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], least: float
) -> dict[str, float]:
    def error(ours: Tensor | None, theirs: Tensor) -> float:
        if ours is None or ours.shape != theirs.shape:
            return math.inf
        norm = theirs.norm().clamp_min(max(least, torch.finfo().tiny))
        return float(((ours - theirs).norm() / norm).nan_to_num(math.inf, math.inf))

    return {
        name: error(found.get(name), theirs)
        for name, theirs in expected.items()
        if theirs.isfinite().all()
    }
