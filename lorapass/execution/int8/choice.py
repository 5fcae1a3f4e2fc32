"""Whether a model's backward is in int8.

How much int8 adds to the gradients' error is about the same for all models. How much bf16 costs is
not, so under `int8_backward="auto"` a trial tells which is worse.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lorapass.bind.bind import weight_names
from lorapass.capture.dynamo import first_line
from lorapass.decide.decisions import Decisions, measures_int8
from lorapass.distributed.agreement import from_everyone
from lorapass.execution.int8.trial import probe_of, squared_changes, trial_fallback_reason
from lorapass.microbatching.microbatches import Batch
from lorapass.notices import notice
from lorapass.runtime.core.int8_backward import allowing_int8
from lorapass.runtime.kernels import kernel_for

# Two runs that round independently are the root of 2 further apart than each is from the truth.
_LARGEST_SHARE = math.sqrt(0.5)
_MOST_ATTEMPTS = 3


class Int8Choice:
    """`verdict` is what the trial found, and None before it."""

    def __init__(self, decisions: Decisions) -> None:
        self.verdict: bool | None = None
        self._decisions, self._plan = decisions, decisions.plan
        self._is_measured = measures_int8(decisions.plan, decisions.sites)
        self._attempts = 0

    def is_on(self, device: torch.device) -> bool:
        is_forced = self._plan.int8_backward == "on" and self._plan.precision in ("auto", "bf16")
        return (is_forced or (self._is_measured and bool(self.verdict))) and has_int8(device)

    def applied(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        if self._plan.int8_backward == "on" and not self.is_on(device):
            kernel, precision = kernel_for(device).name, self._plan.precision
            notice(f"int8_backward='on' does nothing with kernel {kernel} and {precision=}")
        return allowing_int8(self.is_on(device))

    def is_open(self, device: torch.device) -> bool:
        is_undecided = self._is_measured and self.verdict is None
        return is_undecided and device.type == "cpu" and torch.is_grad_enabled()

    def settle(
        self, model: nn.Module, device: torch.device, batch: Batch, run: Callable[[Batch], Any]
    ) -> None:
        """`run` sets `.grad` for a batch. Collective. It leaves the model as it was."""
        if not self.is_open(device):
            return
        labelling = self._decisions.labelling
        own = has_int8(device), trial_fallback_reason(model, batch, labelling)
        abilities, fallback_reasons = zip(*self._from_everyone(own), strict=True)
        if not all(abilities):
            self.verdict = False
        elif any(fallback_reasons):
            self.postpone(model, max(fallback_reasons))
        elif labelling is not None and (probe := probe_of(batch, labelling)) is not None:
            self._try(model, lambda: run(probe))

    @staticmethod
    def postpone(model: nn.Module, fallback_reason: str) -> None:
        if model.training:
            notice(
                "the backward is not in int8, since its error cannot be measured "
                f"{fallback_reason}. "
                "int8_backward='on' is faster, and needs no measurement"
            )

    def _try(self, model: nn.Module, run: Callable[[], Any]) -> None:
        try:
            squares = squared_changes(model, weight_names(model, self._decisions), run)
        except Exception as error:  # If the call itself is wrong, it raises this again.
            if self._plan.world_size > 1:  # The other ranks are somewhere within the trial.
                raise
            return self._fail(first_line(error))
        totals = map(sum, zip(*self._from_everyone(squares), strict=True))
        size, by_int8, by_bf16 = map(math.sqrt, totals)
        if not all(0 < each < math.inf for each in (size, by_int8)):
            return self._fail("the gradients were zero, not finite, or untouched by int8")
        self.verdict = by_int8 <= _LARGEST_SHARE * by_bf16 < math.inf
        outcome, other = ("is", "off") if self.verdict else ("is not", "on")
        notice(
            f"the backward {outcome} in int8, which changes this batch's gradients by "
            f"{by_int8 / size:.1%}; activations in bf16 change them by {by_bf16 / size:.1%}. "
            f"int8_backward='{other}' overrules it"
        )

    def _fail(self, reason: str) -> None:
        self._attempts += 1
        if self._attempts >= _MOST_ATTEMPTS:
            self.verdict = False
            notice(f"the backward is not in int8, since {_MOST_ATTEMPTS} trials failed: {reason}")
        else:
            notice(f"the backward is not yet in int8, since a trial failed: {reason}")

    def _from_everyone(self, value: Any) -> list[Any]:
        return from_everyone(value) if self._plan.world_size > 1 else [value]


def has_int8(device: torch.device) -> bool:
    return getattr(kernel_for(device), "has_int8", False)
