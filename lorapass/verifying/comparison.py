"""How far a step is from the reference's, and how far it may be."""

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Any

from lorapass.errors import ModelError
from lorapass.verifying.reference import StepResult

FORMAT_VERSION = 1
# For the loss and for the worst gradient. Below fp32, these are the least.
_FP32_TOLERANCES, _LOW_TOLERANCES = (1e-4, 2e-3), (1e-2, 5e-2)
# Two roundings of one computation do not err equally in their worst tensor.
_MARGIN = 3
# A gradient this much smaller than the median one is mostly rounding.
_NEGLIGIBLE = 1e-2


@dataclass(frozen=True)
class Comparison:
    """One step at one precision, beside the reference's.

    Errors are relative. A gradient's is the norm of the difference over the reference's norm.
    """

    precision: str
    loss: float
    reference_loss: float
    loss_error: float
    loss_tolerance: float
    gradient_error: float
    gradient_tolerance: float
    where: str
    rank: int
    tensors: int
    wrong_tensors: int

    @property
    def matches(self) -> bool:
        return self.loss_error <= self.loss_tolerance and not self.wrong_tensors

    def __str__(self) -> str:
        wrong = f"; {self.wrong_tensors} are over it" if self.wrong_tensors else ""
        return (
            f"precision {self.precision}: {'match' if self.matches else 'MISMATCH'}\n"
            f"  loss error            {self.loss_error:.2e}  (tolerance {self.loss_tolerance:.1e}; "
            f"{self.loss:.6f} against {self.reference_loss:.6f})\n"
            f"  worst gradient error  {self.gradient_error:.2e}  (tolerance "
            f"{self.gradient_tolerance:.1e} for each of {self.tensors} tensors{wrong})\n"
            f"  at                    {self.where} on rank {self.rank}"
        )


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`, which is true if every comparison matches.

    `subject` says in words what ran. `fault` is what a check found wrong with a rewritten graph.
    """

    subject: str
    is_shrunken: bool
    comparisons: tuple[Comparison, ...]
    fault: str | None = None

    @property
    def matches(self) -> bool:
        return self.fault is None and all(comparison.matches for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.matches

    def to_dict(self) -> dict[str, Any]:
        def entry(comparison: Comparison) -> dict[str, Any]:
            fields = dataclasses.asdict(comparison) | {"matches": comparison.matches}
            # JSON has no infinity.
            return fields | {
                k: None for k, v in fields.items() if type(v) is float and not math.isfinite(v)
            }

        return {
            "format_version": FORMAT_VERSION,
            "subject": self.subject,
            "shrunken": self.is_shrunken,
            "matches": self.matches,
            "comparisons": list(map(entry, self.comparisons)),
            "fault": self.fault,
        }

    def __str__(self) -> str:
        verdict = "matches" if self.matches else "DOES NOT MATCH"
        lines = [self.subject, *map(str, self.comparisons)]
        lines += [f"MISMATCH: a pass made a wrong graph, {self.fault}"] if self.fault else []
        return "\n".join([*lines, f"The plan {verdict} plain autograd."])

    __repr__ = __str__


def compare(
    precision: str, steps: list[StepResult], expected: StepResult, rounded: StepResult | None = None
) -> Comparison:
    """Compare each rank's step with the reference's.

    `rounded` is the reference in bf16, which sets the tolerances below fp32.
    """
    tolerances = _FP32_TOLERANCES
    if rounded is not None:
        own = _loss_error(rounded, expected), max(_gradient_errors(rounded, expected).values())
        tolerances = (
            max(_LOW_TOLERANCES[0], _MARGIN * own[0] if own[0] < math.inf else 0),
            max(_LOW_TOLERANCES[1], _MARGIN * own[1] if own[1] < math.inf else 0),
        )
    errors = {
        (rank, key): error
        for rank, step in enumerate(steps)
        for key, error in _gradient_errors(step, expected).items()
    }
    rank, where = max(errors, key=errors.__getitem__)
    furthest = max(steps, key=lambda step: _loss_error(step, expected))
    wrong = {key for (_, key), error in errors.items() if error > tolerances[1]}
    return Comparison(
        precision, furthest.loss, expected.loss, _loss_error(furthest, expected), tolerances[0],
        errors[rank, where], tolerances[1], where, rank, len(expected.grads), len(wrong),
    )  # fmt: skip


def require_gradients(expected: StepResult) -> None:
    """Refuse a reference whose gradients are all zero, or not finite: it would test nothing."""
    if not all(grad.isfinite().all() for grad in expected.grads.values()):
        raise ModelError("plain autograd gives NaN or infinity: there is nothing to compare with")
    if not any(grad.any() for grad in expected.grads.values()):
        raise ModelError("plain autograd gives no adapter a gradient: the batch reaches no target")


def _loss_error(actual: StepResult, expected: StepResult) -> float:
    return _no_nan(abs(actual.loss - expected.loss) / max(abs(expected.loss), 1e-6))


def _gradient_errors(actual: StepResult, expected: StepResult) -> dict[str, float]:
    norms = {key: float(grad.norm()) for key, grad in expected.grads.items()}
    least = _NEGLIGIBLE * statistics.median(norm for norm in norms.values() if norm)
    return {
        key: _no_nan(float((actual.grads[key] - grad).norm()) / max(norms[key], least))
        for key, grad in expected.grads.items()
    }


def _no_nan(error: float) -> float:
    return math.inf if math.isnan(error) else error
