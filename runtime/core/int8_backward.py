"""Whether the linears that run now may multiply in int8 when their backward comes."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_allowed = contextvars.ContextVar("allows_int8", default=False)
allows_int8 = _is_allowed.get


@contextlib.contextmanager
def allowing_int8(is_allowed: bool) -> Iterator[None]:
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)
