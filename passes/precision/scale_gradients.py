"""Give each stretch of a rewritten graph that works in fp16 a gradient scale of its own."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import networkx as nx
import torch
from torch import fx

from lorapass.passes.analysis.aliasing import may_alias, writes_to
from lorapass.passes.ir.edit import after, call
from lorapass.passes.ir.ops import has_trait, subgraph_of, write_targets
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, needs_gradient, type_of
from lorapass.passes.pattern import ANY, op
from lorapass.runtime.core.sharding import TpGroup
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.gradient_scale import NewGradientScale, ScaleGradient

_FP32 = ANY.where(is_tensor, lambda node: type_of(node).dtype == torch.float32)
# The other operands of these writes may have any dtype.
_WRITE_TO_FP32 = op({"add_", "sub_", "mul_", "div_", "copy_"}, _FP32, ...)


@dataclass(frozen=True)
class ScaleGradients:
    """Keeps fp16 gradients in range where nobody has scaled the loss."""

    name = "scale-gradients"

    def apply(self, program: Program) -> None:
        nodes = list(_all_nodes(program.graph))
        if program.variant.scales_gradients and any(map(_multiplies_in_fp16, nodes)):
            groups = (getattr(node.target, "tp_group", None) for node in nodes)
            _scale_all(program, next(filter(None, groups), None))


def _scale_all(program: Program, tp_group: TpGroup | None) -> None:
    """Scale each stretch of the program, and of the graphs that its ops hold."""
    node: Any
    for node in program.nodes:
        if (body := subgraph_of(node)) is not None:
            inner = Program(body).copy()  # Other variants share it.
            _scale_all(inner, tp_group)
            inner.module.recompile()
            node.target = dataclasses.replace(
                node.target, **{node.target.subgraph_field: inner.module}
            )
    _widen_what_is_written_to_fp32(program)
    for stretch in _stretches(program.nodes, program):
        # Autograd would not follow a write past a border, so such a stretch falls into parts.
        results, entering = _borders(stretch)
        is_written = any(map(writes_to, (*results, *(source for source, _ in entering))))
        unwritten = [node for node in stretch if not _works_in_place(node)]
        for part in _stretches(unwritten, program, False) if is_written else [stretch]:
            _scale(part, tp_group)


def _all_nodes(graph: fx.Graph) -> Iterator[Any]:
    for node in graph.nodes:
        yield node
        if (body := subgraph_of(node)) is not None:
            yield from _all_nodes(body.graph)


def _multiplies_in_fp16(node: fx.Node) -> bool:
    """Whether its backward does. A fused loss has multiplied before it knows the gradient."""
    is_fp16 = getattr(node.target, "compute_dtype", None) == torch.float16
    return is_fp16 and needs_gradient(node) and not has_trait(node, Trait.FUSED_LOSS)


def _widen_what_is_written_to_fp32(program: Program) -> None:
    """Cast `y` in `x += y`, so that an fp32 `x` meets it outside the stretch, and in fp32."""
    for node in program.nodes:
        if _WRITE_TO_FP32.match(node):
            for source in filter(_is_tracked, node.all_input_nodes):
                if type_of(source).dtype == torch.float16:
                    wide = type_of(source).but(dtype=torch.float32, mutated=False)
                    node.replace_input_with(source, call(node, "float", (source,), wide))


def _works_in_place(node: fx.Node) -> bool:
    """Whether it writes to an input, or gives a view of one that is written to."""
    shared = node.all_input_nodes[:1] if may_alias(node) else write_targets(node)
    return any(is_tensor(source) and type_of(source).mutated for source in shared)


def _stretches(
    nodes: list[fx.Node], program: Program, crosses_writes: bool = True
) -> list[list[fx.Node]]:
    """Those `nodes` that hand each other fp16, if a matmul is among them. Each list is in order."""
    links: nx.Graph[fx.Node] = nx.Graph()
    plain = set(filter(_is_plain_op, nodes))
    for node in nodes:
        is_written = is_tensor(node) and type_of(node).mutated
        if node in plain and _stays_inside(node, program) and (crosses_writes or not is_written):
            links.add_edges_from((node, user) for user in node.users if user in plain)
    parts = map(sorted, nx.connected_components(links))
    return [
        part
        for part in parts
        if any(_multiplies_in_fp16(node) or has_trait(node, Trait.FUSED_LOSS) for node in part)
    ]


def _is_plain_op(node: fx.Node) -> bool:
    """Whether it can be in a stretch. An inner graph has its own, and lazy logits stay lazy."""
    is_apart = has_trait(node, Trait.REGION | Trait.LAZY | Trait.READS_LAZILY)
    return node.op.startswith("call") and not is_apart


def _stays_inside(node: fx.Node, program: Program) -> bool:
    """Whether the readers of this value are in its stretch. A hook must see a true gradient."""
    if not needs_gradient(node):
        return False
    if not is_tensor(node):
        return True
    return type_of(node).dtype == torch.float16 and program.output not in node.users


def _borders(stretch: list[fx.Node]) -> tuple[list[fx.Node], list[tuple[fx.Node, fx.Node]]]:
    """The values that leave it, and each that enters with its reader."""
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
    return results, entering


def _scale(stretch: list[fx.Node], tp_group: TpGroup | None) -> None:
    """Scale the gradients that enter the stretch in backward, and undo that where they leave."""
    results, entering = _borders(stretch)
    scale = call(stretch[0], NewGradientScale(tp_group), (), None)
    for source, node in entering:
        entered = call(node, ScaleGradient(is_result=False), (source, scale), type_of(source))
        node.replace_input_with(source, entered)
    for node in results:
        readers = set(node.users)
        left = call(after(node), ScaleGradient(is_result=True), (node, scale), type_of(node))
        node.replace_all_uses_with(left, readers.__contains__)


def _is_tracked(node: fx.Node) -> bool:
    return is_tensor(node) and type_of(node).requires_grad
