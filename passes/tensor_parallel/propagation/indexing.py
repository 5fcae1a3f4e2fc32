"""Carry a demand back through `x[index]`."""

import itertools
from typing import Any

from torch import fx

from lorapass.passes.ir.dims import WHOLE_DIM
from lorapass.passes.tensor_parallel.propagation.demands import Demand, Split
from lorapass.runtime.core.tensor_type import Shape


def through_index(shape: Shape, entries: list[Any], wanted: Demand, ranks: int) -> Any:
    """The demand on the input, and the index to apply to exactly that. None if there is none."""
    inputs = list(itertools.accumulate(entry is not None for entry in entries))
    if isinstance(wanted, Split):
        kept = [i for i, e in enumerate(entries) if e is None or isinstance(e, slice | list)]
        at = kept[wanted.dim]
        if entries[at] is None:
            return None
        dim = inputs[at] - 1
        if entries[at] == WHOLE_DIM:
            return wanted.on(dim), tuple(entries)
        places = _constant_positions(entries[at], shape[dim])
        if places is None:
            return None
        source = wanted.with_period(len(places)).mapped(dim, shape[dim], lambda i: [places[i]])
        return source, (*entries[:at], WHOLE_DIM, *entries[at + 1 :])
    # All of a slice is still only a part of the input: the one key head in a fused qkv.
    narrowed = [i for i, entry in enumerate(entries) if entry is not None and entry != WHOLE_DIM]
    if len(narrowed) == 1 and not wanted.is_mixed:
        at, dim = narrowed[0], inputs[narrowed[0]] - 1
        if chosen := _constant_positions(entries[at], shape[dim]):
            entry = 0 if isinstance(entries[at], int) else WHOLE_DIM
            source = Split(dim, shape[dim], (tuple(chosen),) * ranks)
            return source, (*entries[:at], entry, *entries[at + 1 :])
    return wanted, tuple(entries)


def _constant_positions(entry: Any, size: Any) -> list[int] | None:
    parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    if not isinstance(size, int) or any(isinstance(part, fx.Node) for part in parts):
        return None
    if isinstance(entry, slice):
        return list(range(size)[entry])
    return [position % size for position in (entry if isinstance(entry, list) else [entry])]
