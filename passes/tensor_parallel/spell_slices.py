"""Spell every slice as `x[index]`, the one form that sharding propagation knows."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.dims import WHOLE_DIM
from lorapass.passes.ir.edit import call, erase_unused, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.runtime.core.traits import Trait


@dataclass(frozen=True)
class SpellSlices:
    """`split`, `chunk`, `unbind`, `narrow` and `select` at constant positions become `x[index]`."""

    name = "spell-slices"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if has_trait(node, Trait.SLICE):
                (_spell_part if is_tensor(node) else _spell_parts)(node)
        erase_unused(program)


def _spell_part(node: fx.Node) -> None:
    given = operands(node)
    keeps_dim = type_of(node).ndim == type_of(given.x).ndim
    start, count = (given.start, type_of(node).shape[given.dim]) if keeps_dim else (given.index, 1)
    if isinstance(start, int) and start >= 0 and isinstance(count, int):
        _respell(node, given.x, given.dim, slice(start, start + count) if keeps_dim else start)


def _spell_parts(node: fx.Node) -> None:
    x, dim, parts = operands(node).x, operands(node).dim, value_of(node)
    if not is_tensor(x) or not parts or not all(has_trait(u, Trait.INDEX) for u in node.users):
        return
    entries: list[Any] = list(range(len(parts)))
    if parts[0].ndim == type_of(x).ndim:
        sizes = [part.shape[dim] for part in parts]
        if not all(isinstance(size, int) for size in sizes):
            return
        entries = [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    for user in list(node.users):
        if isinstance(index := operands(user).index, int):
            _respell(user, x, dim, entries[index])


def _respell(node: fx.Node, x: Any, dim: int, entry: Any) -> None:
    index = (*[WHOLE_DIM] * (dim % type_of(x).ndim), entry)
    replace(node, call(node, operator.getitem, (x, index), value_of(node)))
