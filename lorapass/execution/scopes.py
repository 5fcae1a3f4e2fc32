"""What holds for a model while a call lasts, also when calls on several threads overlap."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

from torch import nn

_ENTERED = contextvars.ContextVar("entered_scopes", default=frozenset["Scope"]())


class Scope:
    """True for a thread while that thread is inside."""

    def __bool__(self) -> bool:
        return self in _ENTERED.get()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _ENTERED.set(_ENTERED.get() | {self})
        try:
            yield
        finally:
            _ENTERED.reset(token)


class EvalMode:
    """The first thread to enter switches a model to eval, and the last to leave switches back."""

    def __init__(self) -> None:
        self._scope, self._lock = Scope(), threading.Lock()
        self._users = 0
        self._modes: dict[nn.Module, bool] = {}

    @property
    def interrupts_training(self) -> bool:
        """Whether another thread holds in eval mode a model that this one takes to be training."""
        return not self._scope and any(self._modes.values())

    @contextlib.contextmanager
    def entered(self, model: nn.Module) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._modes = {module: module.training for module in model.modules()}
                model.eval()
            self._users += 1
        try:
            with self._scope.entered():
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    modes, self._modes = self._modes, {}
                    model.train(modes[model])
                    for module, training in modes.items():
                        module.training = training
