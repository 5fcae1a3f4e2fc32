"""Open the subgraphs that `torch.utils.checkpoint` traces to, so that passes see their linears."""

from dataclasses import dataclass

from torch import fx

from lorapass.passes.ir.edit import replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import is_checkpoint, op_name
from lorapass.passes.ir.program import Program


@dataclass(frozen=True)
class InlineCheckpoints:
    """Copies each checkpoint's nodes into the graph, marked for `recompute` to wrap again."""

    name = "inline-checkpoints"

    def apply(self, program: Program) -> None:
        while calls := [node for node in program.nodes if _can_inline(node)]:
            for node in calls:
                _inline(program, node)


def _can_inline(node: fx.Node) -> bool:
    return is_checkpoint(node) and all(op_name(user) == "getitem" for user in node.users)


def _inline(program: Program, node: fx.Node) -> None:
    reference, *inputs = node.args
    assert isinstance(reference, fx.Node)
    body = program.module.get_submodule(str(reference.target)).graph
    assert isinstance(body, fx.Graph)
    copies = dict(zip(body.find_nodes(op="placeholder"), inputs, strict=True))
    *steps, output = (inner for inner in body.nodes if inner.op != "placeholder")
    with program.graph.inserting_before(node):
        for inner in steps:
            copy = copies[inner] = program.graph.node_copy(inner, copies.__getitem__)
            copy.meta["recompute"] = node.meta.get("recompute", node.name)
            if copy.op == "get_attr":
                copy.target = f"{reference.target}.{copy.target}"
    results = fx.map_arg(output.args[0], copies.__getitem__)
    for user in list(node.users):
        replace(user, results[operands(user).index])
    program.graph.erase_node(node)
    if not reference.users:
        program.graph.erase_node(reference)
