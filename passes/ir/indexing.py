"""The index of `x[index]`, in one form."""

from typing import Any

from lorapass.passes.ir.values import is_tensor

WHOLE_DIM = slice(None)


def spelt_out(index: Any, ndim: int) -> list[Any] | None:
    """One entry for each input dim and each new one. None if it indexes by a tensor."""
    entries = list(index) if isinstance(index, tuple) else [index]
    lists = [entry for entry in entries if isinstance(entry, list)]
    if len(lists) > 1 or not all(type(item) is int for entry in lists for item in entry):
        return None
    if any(is_tensor(entry) or isinstance(entry, bool | tuple) for entry in entries):
        return None
    rest = [WHOLE_DIM] * (ndim - sum(entry is not None and entry is not ... for entry in entries))
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *rest, *entries[at + 1 :]]
