"""A model's count of training steps, from which its dropout masks follow."""

import contextlib
from typing import Any

from torch import nn

from lorapass.config.plan import Plan
from lorapass.runtime.random.dropout_keys import Rows, StepNumbering, draw_seed, dropout_step


class DropoutState:
    """The masks of the current step. `steps` counts the steps, and is stored with checkpoints."""

    def __init__(self, model: nn.Module, plan: Plan, steps: int = 0) -> None:
        self.steps = steps
        self._model, self._plan = model, plan
        self._numbering = StepNumbering()
        self._seed_of_step = self._number_of_step = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy repeats none of the original's steps."""
        return vars(self) | {"_numbering": StepNumbering()}

    @property
    def is_used(self) -> bool:
        """Whether the adapters or the model itself drop anything out."""
        own = (each.p for each in self._model.modules() if isinstance(each, nn.Dropout))
        return bool(self._plan.dropout or any(own))

    def begin_step(self, is_divided: bool) -> None:
        """Choose the masks of a new batch, which `is_divided` if it runs in several calls."""
        if self._model.training and self._plan.dropout:
            self._number_of_step = self._numbering.number_after(self.steps)
            self.steps = max(self.steps, self._number_of_step)
        elif self._model.training and is_divided:
            self._seed_of_step, self._number_of_step = draw_seed(), self.steps

    def masks(
        self, rows: Rows | None = None, stage: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        """A scope with this step's masks, for the whole batch or for some `rows` of it."""
        plan = self._plan
        if not self._model.training or (rows is None and not plan.dropout):
            return contextlib.nullcontext()
        seed = plan.seed if plan.dropout else self._seed_of_step
        return dropout_step(seed, self._number_of_step, rows, stage)
