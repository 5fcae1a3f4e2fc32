"""Run the linears that share an input as one op."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.edit import call
from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of, types_in, value_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.linear.lora_linears import LoraLinears


@dataclass(frozen=True)
class FuseSiblings:
    """Merges linears such as q, k and v, or gate and up.

    Their input is then packed and saved once, and gets one gradient.
    """

    name = "fuse-siblings"

    def apply(self, program: Program) -> None:
        first_reader: dict[Any, fx.Node] = {}
        for node in program.nodes:
            if has_trait(node, Trait.MODE_SWITCH):
                first_reader.clear()
            elif isinstance(node.target, LoraLinears):
                stages = program.holders.get(_first_weight(node))
                # Only columns can share a collective, and only with each other.
                group = (operands(node).x, node.target.is_column, stages)
                x = node if node.target.is_row else group
                first = first_reader.setdefault(x, node)
                if first is node:
                    continue
                if reason := _fallback_reason(first, node):
                    cost = "it runs apart from its siblings, which is slower"
                    program.skip(program.name_of(_first_weight(node)), self, f"{cost}: {reason}")
                else:
                    first_reader[x] = _merge(first, node)


def _first_weight(linears: fx.Node) -> Any:
    return sites_of(linears)[0][1].weight


def _fallback_reason(first: fx.Node, later: fx.Node) -> str | None:
    if type_of(operands(later).x).mutated:
        return "the input that it shares is changed in place"
    if any(each.mutated for source in later.all_input_nodes for each in types_in(source)):
        return "its bias is changed in place"
    if any(source > first for source in later.all_input_nodes):
        return "its operands are computed after they have run"
    return None


def _merge(first: Any, later: Any) -> fx.Node:
    """Put one op for the sites of both in the place of the `first`."""
    op = dataclasses.replace(first.target, sites=first.target.sites + later.target.sites)
    left, right = operands(first), operands(later)
    arguments = (left.x, [*left.site_operands, *right.site_operands], [*left.dtypes, *right.dtypes])
    merged = call(first, op, arguments, value_of(first) + value_of(later))
    for old, offset in ((first, 0), (later, len(first.target.sites))):
        for user in list(old.users):
            user.args = (merged, operands(user).index + offset)
        old.graph.erase_node(old)
    return merged


def sibling_groups(program: Program) -> list[list[str]]:
    """The names of the sites in each op that runs more than one."""
    groups: Any = (sites_of(node) for node in program.nodes if isinstance(node.target, LoraLinears))
    names = ([program.name_of(parts.weight) for _, parts in group] for group in groups)
    return [group for group in names if len(group) > 1]
