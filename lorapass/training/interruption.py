"""Turns Ctrl-C into a request that the loop honours where the adapter is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class Interruption:
    """While entered, Ctrl-C only sets `requested`, except inside `abandonable`."""

    def __init__(self) -> None:
        self.requested = False
        self._may_raise = False
        self._previous_handler: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGINT, self._previous_handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Work that changes no weight. A second Ctrl-C leaves it at once."""
        try:
            self._may_raise = True
            yield
            self._may_raise = False
        except BaseException:
            self._may_raise = False
            # The tracer may wrap the KeyboardInterrupt in an error of its own.
            if not self.requested:
                raise

    def _handle(self, *signal_and_frame: object) -> None:
        is_repeat, self.requested = self.requested, True
        if is_repeat and self._may_raise:
            self._may_raise = False
            raise KeyboardInterrupt
