"""Trade time for memory: drop a region's activations and compute them again in backward."""

import itertools
from dataclasses import dataclass

from torch import fx

from lorapass.passes.ir import (
    Program,
    call,
    extract,
    is_tensor,
    item,
    type_of,
    types_in,
    value_of,
)
from lorapass.passes.segments import segments
from lorapass.passes.vocabulary import MATMUL_OPS, op_name
from lorapass.runtime.recompute import Recomputed


@dataclass(frozen=True)
class Recompute:
    """Wraps what the model itself checkpoints or, with `everything`, each segment."""

    everything: bool
    name = "recompute"

    def apply(self, program: Program) -> None:
        regions = self._regions(program)
        if self.everything and not regions and sum(map(_is_linear, program.nodes)) > 2:
            program.skip(
                "graph", self, "it has no block of linears whose interior could be dropped"
            )
        for region in regions:
            if not any(kind.requires_grad for node in region for kind in types_in(node)):
                continue
            inside = set(region)
            inputs = (s for node in region for s in node.all_input_nodes if s not in inside)
            if changed := [s for s in inputs if is_tensor(s) and type_of(s).mutated]:
                reason = f"its input {changed[0].name} is changed in place, so it is kept"
                program.skip(f"region from {region[0].name}", self, reason)
            else:
                _wrap(program, region)

    def _regions(self, program: Program) -> list[list[fx.Node]]:
        if self.everything:
            # A lone linear saves only its input, which a region has to keep too.
            return [
                segment
                for segment in segments(program)
                if sum(map(_is_linear, segment)) > 1
                and not any(op_name(node) in ("head_loss", "deferred") for node in segment)
            ]
        runs = itertools.groupby(program.nodes, key=lambda node: node.meta.get("recompute"))
        return [list(run) for mark, run in runs if mark is not None]


def _is_linear(node: fx.Node) -> bool:
    return op_name(node) in MATMUL_OPS


def _wrap(program: Program, region: list[fx.Node]) -> None:
    inside = set(region)
    results = [node for node in region if any(user not in inside for user in node.users)]
    body, inputs = extract(program, region, tuple(results))
    following = region[-1].next
    wrapped = call(following, Recomputed(body), inputs, tuple(map(value_of, results)))
    for index, result in enumerate(results):
        result.replace_all_uses_with(item(following, wrapped, index), lambda u: u not in inside)
    for node in reversed(region):
        program.graph.erase_node(node)
