"""What a thread is doing with a model. Calls on several threads may overlap."""

import contextlib
import contextvars
import enum
import threading
from collections.abc import Iterator

from torch import nn


class Activity(enum.Enum):
    """Something that a thread can be in the middle of."""

    STEP = "`lorapass.step`, whose calls are all parts of one batch"
    CALL = "a call of the model, into whose graph its backbone is inlined"
    UNTRACED = "calls that run without a trace"
    AGREED = "work on inputs that the ranks have compared already"
    EVALUATION = "calls in eval mode"


_ACTIVE = contextvars.ContextVar("activities", default=frozenset[tuple["CallContext", Activity]]())


class CallContext:
    """The activities that the current thread is within, for one model."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._evaluating_threads = 0
        self._earlier_modes: dict[nn.Module, bool] = {}

    def is_within(self, activity: Activity) -> bool:
        return (self, activity) in _ACTIVE.get()

    @contextlib.contextmanager
    def within(self, *activities: Activity) -> Iterator[None]:
        token = _ACTIVE.set(_ACTIVE.get() | {(self, activity) for activity in activities})
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    @property
    def is_training_interrupted(self) -> bool:
        """Whether another thread holds in eval mode a model that this one takes to be training."""
        return not self.is_within(Activity.EVALUATION) and any(self._earlier_modes.values())

    @contextlib.contextmanager
    def in_eval_mode(self, model: nn.Module) -> Iterator[None]:
        """The first thread to enter switches to eval, and the last to leave switches back."""
        with self._lock:
            if not self._evaluating_threads:
                self._earlier_modes = {module: module.training for module in model.modules()}
                model.eval()
            self._evaluating_threads += 1
        try:
            with self.within(Activity.EVALUATION):
                yield
        finally:
            with self._lock:
                self._evaluating_threads -= 1
                if not self._evaluating_threads:
                    modes, self._earlier_modes = self._earlier_modes, {}
                    model.train(modes[model])
                    for module, training in modes.items():
                        module.training = training
