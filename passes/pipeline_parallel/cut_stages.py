"""Cut a rewritten graph into one program for each stage."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.errors import PlanError
from lorapass.passes.ir.edit import erase_unused
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of, value_of
from lorapass.passes.pipeline_parallel.crossings import Crossings, find_crossings
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.collectives import CopyToRegion


@dataclass(frozen=True)
class Stage:
    """Its program takes the whole graph's inputs, then `received`, and returns `sent`.

    A value that skips stages passes through those between. The last stage returns the result.
    """

    program: Program
    received: tuple[TensorType, ...]
    sent: tuple[TensorType, ...]


def common_part(program: Program) -> tuple[Program, list[fx.Node]]:
    """The results that need no stage's weights, such as a table to cache, and their program."""
    activations = set(find_crossings(program.graph, program.holders, ()).activations)
    results = [node for node in program.output.all_input_nodes if node not in activations]
    return _part_of(program, lambda node: node not in activations, (), results), results


def cut_stages(program: Program, count: int, result: fx.Node) -> list[Stage]:
    crossings = find_crossings(program.graph, program.holders, [result])
    cuts = _cuts(program, crossings, program.holders, count)
    activations = set(crossings.activations)
    stages: list[Stage] = []
    for first, last in zip([-1, *cuts], [*cuts, len(crossings.activations) - 1], strict=True):
        own = set(crossings.activations[first + 1 : last + 1])
        received = crossings.live[first] if first >= 0 else ()
        sent = crossings.live[last] if len(stages) < count - 1 else (result,)
        part = _part_of(
            program, lambda n, own=own: n in own or n not in activations, received, sent
        )
        stages.append(Stage(part, tuple(map(type_of, received)), tuple(map(type_of, sent))))
    return stages


def _cuts(
    program: Program, crossings: Crossings, weights: Mapping[fx.Node, Collection[int]], count: int
) -> list[int]:
    """Where each stage but the last ends: the narrowest place that the weights allow."""
    cuts: list[int] = []
    previous = 0
    for index, node in enumerate(crossings.activations):
        for weight in (source for source in node.all_input_nodes if source in weights):
            allowed = weights[weight]
            if op_name(node) != "embedding" and "embedding" in map(op_name, weight.users):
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


def _mismatch(problem: str) -> PlanError:
    return PlanError(
        f"this call does not fit the pipeline stages: {problem}. They were chosen for another "
        "kind of input: pass transform an example= like this batch"
    )


def _part_of(
    program: Program, keeps: Any, received: Sequence[fx.Node], sent: Sequence[fx.Node]
) -> Program:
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
        if node.op not in ("placeholder", "output") and keeps(node):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in sent))
    names = {copies[node]: name for node, name in program.names.items()}
    part = Program(fx.GraphModule(program.module, graph), names, program.skipped, is_stage=True)
    erase_unused(part, also=lambda node: op_name(node) == "deferred")
    for node in part.nodes:
        if isinstance(node.target, CopyToRegion):
            _drop_unread(node)
    return part


def _drop_unread(enter: Any) -> None:
    """Of the bucket of adapters, a stage sums only its own."""
    users = list(enter.users)
    enter.meta["value"] = tuple(value_of(user) for user in users)
    enter.args = tuple(enter.args[user.args[1]] for user in users)
    for index, user in enumerate(users):
        user.update_arg(1, index)
