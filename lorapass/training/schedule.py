"""The learning rate of each step."""

import math
from collections.abc import Callable

DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}
DEFAULT_DECAY = "linear"
DEFAULT_WARMUP = 0.05


def learning_rate(
    step: int, steps: int, peak: float, decay: str = DEFAULT_DECAY, warmup: float = DEFAULT_WARMUP
) -> float:
    """The learning rate of a step: a linear warm-up, then a decay. No step has a rate of 0.

    Args:
        step: The step, from 1 to `steps`.
        steps: The length of the run.
        peak: The rate at the end of the warm-up.
        decay: "linear", "cosine" or "constant".
        warmup: A number of steps or, below 1, a fraction of the run.

    Example:
        >>> learning_rate(2, steps=40, peak=2e-4)
        0.0002
    """
    rising = warmup_steps(warmup, steps)
    if step <= rising:
        return peak * step / rising
    return peak * DECAYS[decay]((step - rising - 1) / (steps - rising))


def warmup_steps(warmup: float, steps: int) -> int:
    """The length of the warm-up. `warmup` is a number of steps or, below 1, a fraction."""
    return int(warmup) if warmup >= 1 else steps_in(warmup, steps)


def steps_in(fraction: float, steps: int) -> int:
    """A fraction of `steps`, rounded up but not for float error: 0.07 of 100 steps is 7."""
    return math.ceil(round(fraction * steps, 9))
