"""What a backend needs to know of a graph from Dynamo."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import annotate
from lorapass.utils.text import first_line


def as_program(module: fx.GraphModule, inputs: Sequence[Any], names: Mapping[int, str]) -> Program:
    """The IR of a graph from Dynamo. `names` has the site of each weight, by the tensor's id."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    annotate({node: node.meta.get("example_value") for graph in graphs for node in graph.nodes})
    placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return Program(module, {n: names[id(value)] for n, value in placeholders if id(value) in names})


def guard_global_hooks() -> None:
    """Make the current trace depend on the hooks for all modules, which Dynamo does not guard."""
    tables = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for kind in ("forward_pre", "forward", "backward_pre", "backward"):
        table = AttrSource(tables, f"_global_{kind}_hooks")
        install_guard(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def break_reason(module: fx.GraphModule) -> str | None:
    """Why Dynamo ended this graph before the function returned."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    where = f" in {reason.user_stack[-1].name}()" if reason.user_stack else ""
    return f"{first_line(reason.reason)}{where}"


def placeholder_results(module: fx.GraphModule) -> Callable[..., Any]:
    """A stand-in for a graph that computes nothing: it returns zeros of the traced shapes."""

    def concrete(size: Any, known: Mapping[Any, int]) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        value = size.node.expr.xreplace(known)
        return size.node.hint if getattr(value, "free_symbols", None) else int(value)

    def stand_in(example: Any, known: Mapping[Any, int]) -> Any:
        if not isinstance(example, Tensor):
            return concrete(example, known)
        zeros = torch.zeros([concrete(size, known) for size in example.shape], dtype=example.dtype)
        return zeros.requires_grad_(example.requires_grad).clone()

    def run(*inputs: Any) -> Any:
        pairs = zip(given, inputs, strict=True)
        known = {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}
        return tuple(stand_in(example, known) for example in examples)

    (output,) = module.graph.find_nodes(op="output")
    examples = [node.meta.get("example_value") for node in output.args[0]]
    given = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return run
