"""Loss scaling, without which small gradients vanish in fp16."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_FIRST, _LARGEST, _SMALLEST = 2.0**16, 2.0**24, 2.0**-8
_STEPS_BEFORE_GROWTH = 2000


@dataclass
class LossScale:
    """The factor on the loss in backward: a power of two, so that scaling rounds nothing.

    `latest` has the loss and the gradient norm that it last judged.
    """

    value: float = _FIRST
    steps_at_value: int = 0
    latest: tuple[float, float] = (math.nan, math.nan)

    def state(self) -> dict[str, float]:
        return {"value": self.value, "steps_at_value": self.steps_at_value}

    def restore(self, state: Mapping[str, float]) -> None:
        self.value, self.steps_at_value = state["value"], int(state["steps_at_value"])

    def accepts(self, loss: float, gradient_norm: float) -> bool:
        """False if the gradients have overflowed, and the batch must run again at the new value.

        No scale mends a loss that is not finite, so that is left for the caller to find.
        """
        self.latest = loss, gradient_norm
        if math.isfinite(gradient_norm):
            self.steps_at_value += 1
            if self.steps_at_value >= _STEPS_BEFORE_GROWTH:
                self.value, self.steps_at_value = min(2 * self.value, _LARGEST), 0
            return True
        if not math.isfinite(loss) or self.value <= _SMALLEST:
            return True
        self.value, self.steps_at_value = self.value / 2, 0
        return False
