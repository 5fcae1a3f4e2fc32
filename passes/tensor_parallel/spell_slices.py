"""Carry a demand back through `x[index]`, the one form that slices take under these passes."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import (
    Program,
    Shape,
    argument,
    call,
    erase_unused,
    is_tensor,
    replace,
    type_of,
    value_of,
)
from lorapass.passes.tensor_parallel.propagation.demands import Demand, Split

_ALL = slice(None)


@dataclass(frozen=True)
class SpellSlices:
    """`split`, `chunk`, `unbind`, `narrow` and `select` at constant places become `x[index]`."""

    name = "spell-slices"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            name = op_name(node)
            if name in ("split", "chunk", "unbind"):
                _spell_parts(node, name)
            elif name in ("narrow", "select"):
                start = argument(node, 2, "start" if name == "narrow" else "index")
                dim = argument(node, 1, "dim")
                count = type_of(node).shape[dim] if name == "narrow" else 1
                if isinstance(start, int) and start >= 0 and isinstance(count, int):
                    entry = slice(start, start + count) if name == "narrow" else start
                    _respell(node, node.args[0], dim, entry)
        erase_unused(program)


def _spell_parts(node: fx.Node, name: str) -> None:
    x, parts = argument(node, 0, "input"), value_of(node)
    if not is_tensor(x) or not all(op_name(user) == "getitem" for user in node.users):
        return
    dim = argument(node, 1 if name == "unbind" else 2, "dim", 0)
    entries: list[Any] = list(range(len(parts)))
    if name != "unbind":
        sizes = [part.shape[dim] for part in parts]
        if not all(isinstance(size, int) for size in sizes):
            return
        entries = [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    for user in list(node.users):
        if isinstance(user.args[1], int):
            _respell(user, x, dim, entries[user.args[1]])


def _respell(node: fx.Node, x: Any, dim: int, entry: Any) -> None:
    index = (*[_ALL] * (dim % type_of(x).ndim), entry)
    replace(node, call(node, operator.getitem, (x, index), value_of(node)))


def spelt_out(index: Any, ndim: int) -> list[Any] | None:
    """One entry for each input dim and each new one. None if it indexes by a tensor."""
    entries = list(index) if isinstance(index, tuple) else [index]
    lists = [entry for entry in entries if isinstance(entry, list)]
    if len(lists) > 1 or not all(type(item) is int for entry in lists for item in entry):
        return None
    if any(is_tensor(entry) or isinstance(entry, bool | tuple) for entry in entries):
        return None
    rest = [_ALL] * (ndim - sum(entry is not None and entry is not ... for entry in entries))
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *rest, *entries[at + 1 :]]


def through_index(shape: Shape, entries: list[Any], wanted: Demand, ranks: int) -> Any:
    """The demand on the input, and the index to apply to exactly that. None if there is none."""
    inputs = list(itertools.accumulate(entry is not None for entry in entries))
    if isinstance(wanted, Split):
        kept = [i for i, e in enumerate(entries) if e is None or isinstance(e, slice | list)]
        at = kept[wanted.dim]
        if entries[at] is None:
            return None
        dim = inputs[at] - 1
        if entries[at] == _ALL:
            return wanted.on(dim), tuple(entries)
        places = _constant_positions(entries[at], shape[dim])
        if places is None:
            return None
        source = wanted.with_period(len(places)).mapped(dim, shape[dim], lambda i: [places[i]])
        return source, (*entries[:at], _ALL, *entries[at + 1 :])
    # All of a slice is still only a part of the input: the one key head in a fused qkv.
    narrowed = [i for i, entry in enumerate(entries) if entry is not None and entry != _ALL]
    if len(narrowed) == 1 and not wanted.is_mixed:
        at, dim = narrowed[0], inputs[narrowed[0]] - 1
        if chosen := _constant_positions(entries[at], shape[dim]):
            entry = 0 if isinstance(entries[at], int) else _ALL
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
