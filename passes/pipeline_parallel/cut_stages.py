"""The pass that cuts a rewritten graph into one program for each pipeline stage."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.errors import PlanError
from lorapass.passes.ir.edit import erase_unused
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.passes.pipeline_parallel.crossings import Crossings, find_crossings
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import CopyToRegion


@dataclass(frozen=True)
class CutStages:
    """Sets `program.stages` to `count` programs that together compute the loss.

    Each takes the whole graph's inputs, then what the stage before it returns. A value that skips
    stages passes through those between. The last stage returns the loss.
    """

    count: int
    name = "cut-stages"

    def apply(self, program: Program) -> None:
        loss = _loss_of(program)
        crossings = find_crossings(program.graph, program.holders, [loss])
        cuts = _cuts(program, crossings, self.count)
        ends = [-1, *cuts, len(crossings.activations) - 1]
        borders = [(), *(crossings.live[cut] for cut in cuts), (loss,)]
        activations, stages = set(crossings.activations), []
        for stage in range(self.count):
            own = crossings.activations[ends[stage] + 1 : ends[stage + 1] + 1]
            others = activations.difference(own)
            stages.append(_part_of(program, others, borders[stage], borders[stage + 1]))
        program.stages = stages


def received_types(stage: Program, whole: Program) -> list[TensorType]:
    """The types of what a stage takes from the one before it."""
    inputs = stage.graph.find_nodes(op="placeholder")
    return [type_of(node) for node in inputs[len(whole.graph.find_nodes(op="placeholder")) :]]


def sent_types(stage: Program) -> list[TensorType]:
    """The types of a stage's results."""
    results: Any = stage.output.args[0]
    return [type_of(node) for node in results]


def is_scalar(result: Any) -> bool:
    """Whether it is a tensor of one element, as a loss is."""
    return is_tensor(result) and math.prod(type_of(result).shape) == 1


def common_part(program: Program) -> tuple[Program, list[fx.Node]]:
    """The program of the results that need no stage's weights, such as a table to cache."""
    activations = set(find_crossings(program.graph, program.holders, ()).activations)
    results = [node for node in program.output.all_input_nodes if node not in activations]
    return _part_of(program, activations, (), results), results


def _loss_of(program: Program) -> fx.Node:
    """The result that the variant names. By default the first scalar, or else the last tensor."""
    results: Any = program.output.args[0]
    if program.variant.loss is not None:
        return results[program.variant.loss]
    tensors = [node for node in program.output.all_input_nodes if is_tensor(node)]
    return next(filter(is_scalar, tensors), tensors[-1])


def _cuts(program: Program, crossings: Crossings, count: int) -> list[int]:
    """Where each stage but the last ends: the narrowest point that the weights allow."""
    cuts: list[int] = []
    previous = 0
    for index, node in enumerate(crossings.activations):
        for weight in (source for source in node.all_input_nodes if source in program.holders):
            allowed = program.holders[weight]
            if not _is_lookup(node) and any(map(_is_lookup, weight.users)):
                allowed = (max(allowed),)  # A tied head runs in the last stage that has its weight.
            if len(cuts) not in allowed:
                gap = range(previous, index)
                cuts.append(min(gap, key=crossings.bytes_after, default=-1))
                is_cut = gap and crossings.bytes_after(cuts[-1]) < math.inf
                if not is_cut or len(cuts) not in allowed:
                    raise _mismatch(f"it cannot be cut before {program.name_of(weight)}")
            previous = index
    if len(cuts) != count - 1:
        raise _mismatch(f"it reaches only {len(cuts) + 1} of the {count} stages")
    return cuts


def _is_lookup(node: fx.Node) -> bool:
    return has_trait(node, Trait.EMBEDDING)


def _mismatch(problem: str) -> PlanError:
    return PlanError(
        f"this call does not fit the pipeline stages: {problem}. They were chosen for another "
        "kind of input: pass transform an example= like this batch"
    )


def _part_of(
    program: Program,
    left_out: Collection[fx.Node],
    received: Sequence[fx.Node],
    sent: Sequence[fx.Node],
) -> Program:
    """A copy without the nodes `left_out`, which also takes `received`, and returns `sent`."""
    graph = fx.Graph()
    inputs = program.graph.find_nodes(op="placeholder")
    copies = {node: graph.placeholder(node.name) for node in (*inputs, *received)}
    for node, copy in copies.items():
        copy.meta["value"] = value_of(node)
    for node in received:
        if type_of(node).mutated:  # What is received is a leaf, which must not be written to.
            copies[node] = graph.call_method("clone", (copies[node],))
            copies[node].meta["value"] = value_of(node)
    for node in program.nodes:
        if node.op not in ("placeholder", "output") and node not in left_out:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in sent))
    names = {copies[node]: name for node, name in program.names.items()}
    module = fx.GraphModule(program.module, graph)
    part = dataclasses.replace(
        program, module=module, names=names, is_stage=True, holders={}, stages=[]
    )
    erase_unused(part, also=lambda node: has_trait(node, Trait.LAZY))
    for node in part.nodes:
        if isinstance(node.target, CopyToRegion):
            _drop_unread(node)
    return part


def _drop_unread(bucket: Any) -> None:
    """Keep only the stage's own adapters in the bucket whose gradients the ranks sum."""
    users = list(bucket.users)
    bucket.meta["value"] = tuple(value_of(user) for user in users)
    operands(bucket).values = [operands(bucket).values[operands(user).index] for user in users]
    for index, user in enumerate(users):
        operands(user).index = index
