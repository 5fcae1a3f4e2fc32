"""Trade time for memory: drop a region's activations and compute them again in backward."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from torch import fx

from lorapass.passes.analysis.residual_blocks import segments
from lorapass.passes.ir.edit import call, extract, item
from lorapass.passes.ir.ops import CASTS, RESHAPES, is_linear, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, types_in, value_of
from lorapass.runtime.ops.linear.lora_experts import LoraExperts
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.live_tokens import LiveTokens
from lorapass.runtime.ops.recompute import Recomputed

_SAVE_NO_VALUES = CASTS | RESHAPES | {"getitem", "add", "sub", "contiguous", "dropout"}


@dataclass(frozen=True)
class Recompute:
    """Wraps what the model itself checkpoints or, with `everything`, each segment.

    If the variant has a set `recomputed`, it wraps each segment too. One is then recomputed only
    while that set has the names of its weights.
    """

    everything: bool
    name = "recompute"

    def apply(self, program: Program) -> None:
        chosen = program.variant.recomputed
        everything = self.everything or chosen is not None
        regions = _regions(program, everything)
        if everything and not regions and sum(map(is_linear, program.nodes)) > 2:
            program.skip(
                "graph", self, "it has no block of linears whose interior could be dropped"
            )
        for region in regions:
            if not _trains(region):
                continue
            if changed := _changed_inputs(region):
                reason = f"its input {changed[0].name} is changed in place, so it is kept"
                program.skip(f"region from {region[0].name}", self, reason)
            else:
                _wrap(program, region, chosen)


def _regions(program: Program, everything: bool) -> list[list[fx.Node]]:
    if everything:
        return list(filter(_has_interior, segments(program)))
    runs = itertools.groupby(program.nodes, key=lambda node: node.meta.get("recompute"))
    return [list(run) for mark, run in runs if mark is not None]


def can_recompute(segment: Sequence[fx.Node]) -> bool:
    return _has_interior(segment) and _trains(segment) and not _changed_inputs(segment)


def copy_of(program: Program) -> Program:
    """To keep a graph as it is before its regions are wrapped."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(program.graph, copies))
    names = {copies[node]: name for node, name in program.names.items()}
    holders = {copies[node]: stages for node, stages in program.holders.items() if node in copies}
    module = fx.GraphModule(program.module, graph)
    return dataclasses.replace(
        program, module=module, names=names, holders=holders, skipped=list(program.skipped)
    )


def _has_interior(segment: Sequence[fx.Node]) -> bool:
    """A lone linear saves only its input, which a region has to keep too."""
    is_head = any(op_name(node) in ("head_loss", "deferred") for node in segment)
    return sum(map(is_linear, segment)) > 1 and not is_head


def _trains(region: Sequence[fx.Node]) -> bool:
    return any(tensor_type.requires_grad for node in region for tensor_type in types_in(node))


def _changed_inputs(region: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(region)
    inputs = (s for node in region for s in node.all_input_nodes if s not in inside)
    return [source for source in inputs if is_tensor(source) and type_of(source).mutated]


def last_linears(region: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """Those whose results are only added up need not be multiplied again."""
    matters: dict[fx.Node, bool] = {}
    for node in reversed(region):
        is_read = any(matters.get(user, False) for user in node.users)
        is_index = any(not tensor_type.dtype.is_floating_point for tensor_type in types_in(node))
        matters[node] = is_read or is_index or op_name(node) not in _SAVE_NO_VALUES
        # A sharded one has a collective to repeat.
        if type(node.target) in (LoraLinears, LoraExperts) and not is_read:
            yield node


def _wrap(program: Program, region: list[fx.Node], chosen: Set[str] | None) -> None:
    # Which tokens are live must not be decided again, perhaps otherwise, in backward.
    starts = (at + 1 for at, node in enumerate(region) if isinstance(node.target, LiveTokens))
    if start := next(starts, 0):
        region = region[start + len(region[start - 1].users) :]
    inside = set(region)
    for node in last_linears(region):
        node.update_kwarg("ends_region", True)
    results = [node for node in region if any(user not in inside for user in node.users)]
    body, inputs = extract(program, region, tuple(results))
    following = region[-1].next
    weights = {program.names[source] for source in inputs if source in program.names}
    is_wanted = None if chosen is None else functools.partial(operator.le, weights, chosen)
    wrapped = call(following, Recomputed(body, is_wanted), inputs, tuple(map(value_of, results)))
    for index, result in enumerate(results):
        result.replace_all_uses_with(item(following, wrapped, index), lambda u: u not in inside)
    for node in reversed(region):
        program.graph.erase_node(node)
