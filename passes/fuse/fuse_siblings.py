"""Run the linears that share an input as one op."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.edit import call
from lorapass.passes.ir.ops import MODE_SWITCHES, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of, value_of
from lorapass.runtime.core.sharding import ROW
from lorapass.runtime.ops.linear.lora_linears import LoraLinears


@dataclass(frozen=True)
class FuseSiblings:
    """q, k and v, or gate and up: the input is packed and saved once, and gets one gradient."""

    name = "fuse-siblings"

    def apply(self, program: Program) -> None:
        first_reader: dict[Any, fx.Node] = {}
        for node in program.nodes:
            if op_name(node) in MODE_SWITCHES:
                first_reader.clear()
            elif isinstance(node.target, LoraLinears):
                sharding = node.target.sites[0].sharding
                # Only columns can share a collective, and only with each other.
                is_row = sharding is not None and sharding.role == ROW
                stages = program.holders.get(_first_weight(node))
                x = node if is_row else (node.args[0], sharding is None, stages)
                first = first_reader.setdefault(x, node)
                if first is node:
                    continue
                if reason := _fallback_reason(first, node):
                    program.skip(program.name_of(_first_weight(node)), self, reason)
                else:
                    first_reader[x] = _merge(first, node)


def _first_weight(linears: Any) -> fx.Node:
    return linears.args[1][0][0]


def _fallback_reason(first: fx.Node, later: fx.Node) -> str | None:
    if type_of(later.args[0]).mutated:
        return "the input that it shares is changed in place"
    if any(source > first for source in later.all_input_nodes):
        return "its operands are computed after its siblings have run"
    return None


def _merge(first: Any, later: Any) -> fx.Node:
    op = dataclasses.replace(first.target, sites=first.target.sites + later.target.sites)
    x, operands, dtypes = first.args
    arguments = (x, [*operands, *later.args[1]], [*dtypes, *later.args[2]])
    merged = call(first, op, arguments, value_of(first) + value_of(later))
    for old, offset in ((first, 0), (later, len(operands))):
        for user in list(old.users):
            user.args = (merged, user.args[1] + offset)
        old.graph.erase_node(old)
    return merged


def sibling_groups(program: Program) -> list[list[str]]:
    """The names of the sites in each op that runs more than one."""
    operands: list[Any] = [n.args[1] for n in program.nodes if isinstance(n.target, LoraLinears)]
    return [[program.name_of(site[0]) for site in group] for group in operands if len(group) > 1]
