"""Spell every slice as `x[index]`, the one form that sharding propagation knows."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.edit import call, erase_unused, replace
from lorapass.passes.ir.indexing import WHOLE_DIM
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of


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
    index = (*[WHOLE_DIM] * (dim % type_of(x).ndim), entry)
    replace(node, call(node, operator.getitem, (x, index), value_of(node)))
