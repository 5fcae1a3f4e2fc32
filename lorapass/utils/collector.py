"""Keep Python's garbage collector from walking through objects that are all here to stay."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A scope for imports and traces, of whose time collections would take a fifth."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # The user's frozen objects must stay so.
            # This puts the new objects in the oldest generation, without looking at them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
