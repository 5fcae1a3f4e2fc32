"""Notices for the user. They go through the `lorapass` logger, by default to stderr.

A notice says what happened, what it costs and what to do. It is told once for each model.
"""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

logger = logging.getLogger("lorapass")

_told_in_scope = contextvars.ContextVar[set[str] | None]("told_in_scope", default=None)
_told_outside: set[str] = set()


def notice(message: str) -> None:
    """Report a slower path or something left alone, unless this scope has been told already."""
    told = _told_in_scope.get()
    told = _told_outside if told is None else told
    if message not in told:
        told.add(message)
        logger.warning("lorapass: %s", message)


@contextlib.contextmanager
def own_notices(told: set[str] | None = None) -> Iterator[None]:
    """A scope that remembers its notices in `told`. Within another scope, that one counts."""
    outer = _told_in_scope.get()
    own = set() if told is None else told
    token = _told_in_scope.set(own if outer is None else outer)
    try:
        yield
    finally:
        _told_in_scope.reset(token)


def forget_notices() -> None:
    """Let the notices that were told outside any scope be told again."""
    _told_outside.clear()
