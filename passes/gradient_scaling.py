"""Give each stretch of a rewritten graph that works in fp16 a gradient scale of its own."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import networkx as nx
import torch
from torch import fx

from lorapass.notices import notice
from lorapass.passes.ir import Program, after, call, is_tensor, type_of, types_in
from lorapass.passes.recompute import copy_of
from lorapass.passes.vocabulary import op_name, write_targets
from lorapass.runtime.gradient_scale import NewGradientScale, ScaleGradient
from lorapass.runtime.lazy_logits import Deferred
from lorapass.runtime.recompute import Recomputed
from lorapass.runtime.sharding import Peers

# The field in which an op holds a graph of its own.
_INNER_GRAPH = {Recomputed: "body", Deferred: "compute"}


def needs_scaling(program: Program) -> bool:
    return any(map(_multiplies_in_fp16, _all_nodes(program.graph)))


def with_scaled_gradients(program: Program, peers: Peers | None = None) -> Program:
    """A copy of `program`. Only its gradients' rounding differs."""
    program = copy_of(program)
    ops = (node.target for node in _all_nodes(program.graph))
    peers = peers or next((op.peers for op in ops if hasattr(op, "peers")), None)
    node: Any
    for node in program.nodes:
        if field := _INNER_GRAPH.get(type(node.target)):
            inner = with_scaled_gradients(Program(getattr(node.target, field)), peers).module
            inner.recompile()
            node.target = dataclasses.replace(node.target, **{field: inner})
    for stretch in _stretches(program):
        _scale(stretch, peers)
    return program


def _all_nodes(graph: fx.Graph) -> Iterator[Any]:
    for node in graph.nodes:
        yield node
        if field := _INNER_GRAPH.get(type(node.target)):
            yield from _all_nodes(getattr(node.target, field).graph)


def _multiplies_in_fp16(node: fx.Node) -> bool:
    """In backward. The fused loss has done that before it knows the gradient."""
    is_fp16 = getattr(node.target, "arithmetic", None) == torch.float16
    is_trained = any(kind.requires_grad for kind in types_in(node))
    return is_fp16 and is_trained and op_name(node) != "head_loss"


def _stretches(program: Program) -> list[list[fx.Node]]:
    """Ops that hand each other fp16, if a matmul is among them. Each list is in order."""
    links: nx.Graph[fx.Node] = nx.Graph()
    for node in program.nodes:
        if _is_plain_op(node) and _stays_inside(node, program):
            links.add_edges_from((node, user) for user in node.users if _is_plain_op(user))
    parts = map(sorted, nx.connected_components(links))
    return [part for part in parts if any(map(_multiplies_in_fp16, part))]


def _is_plain_op(node: fx.Node) -> bool:
    """An inner graph has stretches of its own, and lazy logits must stay as they are."""
    is_opaque = op_name(node) in ("recomputed", "deferred", "through_logits")
    return node.op.startswith("call") and not is_opaque


def _stays_inside(node: fx.Node, program: Program) -> bool:
    """Whether the readers of this value are in its stretch. A hook must see a true gradient."""
    if not any(kind.requires_grad for kind in types_in(node)):
        return False
    if not is_tensor(node):
        return True
    return type_of(node).dtype == torch.float16 and program.output not in node.users


def _scale(stretch: list[fx.Node], peers: Peers | None) -> None:
    inside = set(stretch)
    tracked = [node for node in stretch if _is_tracked(node)]
    # A returned value is left and entered again, even by a reader that another way keeps inside.
    results = [node for node in tracked if not inside.issuperset(node.users)]
    entering = [
        (source, node)
        for node in stretch
        for source in node.all_input_nodes
        if _is_tracked(source) and (source not in inside or source in results)
    ]
    if any(source in write_targets(node) for source, node in entering):
        notice("fp16 gradients may underflow in a block that works in place: use lorapass.step")
        return
    scale = call(stretch[0], NewGradientScale(peers), (), None)
    for source, node in entering:
        entered = call(node, ScaleGradient(is_result=False), (source, scale), type_of(source))
        node.replace_input_with(source, entered)
    for node in results:
        readers = set(node.users)
        left = call(after(node), ScaleGradient(is_result=True), (node, scale), type_of(node))
        node.replace_all_uses_with(left, readers.__contains__)


def _is_tracked(node: fx.Node) -> bool:
    return is_tensor(node) and type_of(node).requires_grad
