"""Give a backend the flat graph, and feed its result the stamps' weights at each call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.builder import GraphArg
from torch.fx._lazy_graph_module import _make_graph_module

from lorapass.capture.dynamo.stamping.conditions import Script
from lorapass.capture.dynamo.stamping.flatten import FlatGraph, stamp
from lorapass.capture.dynamo.stamping.history import History
from lorapass.capture.dynamo.stamping.paths import define
from lorapass.capture.dynamo.stamping.templates import graph_inputs


def compile_flat(
    backend: Callable[..., Any], history: History, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """What `backend` makes of a graph from Dynamo once its stamps are expanded."""
    graph = module.graph
    if not graph.find_nodes(op="call_function", target=stamp):
        return backend(module, inputs)
    parts = {
        node.target: getattr(module, node.target)
        for node in graph.nodes
        if node.op in ("get_attr", "call_module")
    }
    flat = FlatGraph(parts, graph_inputs(history), lambda n: flat.placeholder(n.name, n.meta))
    given = graph.find_nodes(op="placeholder")
    order = {flat.copy_of(node): (node._sort_key,) for node in given}
    values = dict(zip(order, inputs, strict=True))
    flat.add(node for node in graph.nodes if node.op != "placeholder")
    order |= {node: weight.order for node, weight in flat.weights.items()}
    values |= {node: weight.tensor for node, weight in flat.weights.items()}
    placeholders = sorted(order, key=order.__getitem__)
    first = next(node for node in flat.graph.nodes if node.op != "placeholder")
    for node in placeholders:
        first.prepend(node)
    flat_module = _make_graph_module(flat.subgraphs, flat.graph)
    flat_module.meta.update(module.meta)
    flat_module.compile_subgraph_reason = module.compile_subgraph_reason
    # A backend may change its graph.
    gather = _gatherer(flat, [flat.copies[node] for node in given], placeholders)
    _guard(flat, history)
    compiled = backend(flat_module, [values[node] for node in placeholders])
    _pass_modules(flat, graph)
    return lambda *arguments: compiled(*gather(arguments))


def _gatherer(
    flat: FlatGraph, given: list[fx.Node], placeholders: list[fx.Node]
) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from Dynamo's inputs, followed by the stamped modules, to the flat graph's."""
    positions = {node: index for index, node in enumerate(given)}
    by_path = {}
    count = len(given)
    for call in flat.stamps:
        for weight in call.template.weights.values():
            by_path[call.root + weight.path[len(call.template.root) :]] = count
            count += 1
    positions |= {node: by_path[weight.path] for node, weight in flat.weights.items()}
    picks, own = [positions[node] for node in placeholders], len(given)
    getters = [call.template.weights_of for call in flat.stamps]

    def gather(arguments: Sequence[Any]) -> list[Any]:
        values = list(arguments[:own])
        for weights_of, module in zip(getters, arguments[own:], strict=True):
            values += weights_of(module)
        return [values[index] for index in picks]

    return gather


def _pass_modules(flat: FlatGraph, graph: fx.Graph) -> None:
    """Add the stamped modules to the inputs of Dynamo's graph, from which it writes the call."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        for call in flat.stamps:
            argument = GraphArg(call.source, None, False, None, is_tensor=False)
            graph.placeholder("stamped").meta["grapharg"] = argument


def _guard(flat: FlatGraph, history: History) -> None:
    """Add one guard, which holds while each stamped module still matches its template."""
    script = Script(None)
    for call in flat.stamps:
        script.require(f"{script.constant(call.template.matches)}({script.load(call.root)}, L, G)")
    script.require_aliases(flat.aliases)
    all_match = define([*script.lines, "return True"], "L, G", script.constants)
    global_scope = history.output.global_scope

    def holds(local_scope: Any) -> bool:
        try:
            return all_match(local_scope, global_scope)
        except Exception:
            return False

    def add(builder: Any, guard: Any) -> None:
        reason = ["each stamped module is like the one that was traced"]
        builder.guard_manager.root.add_epilogue_lambda_guard(holds, reason, None)

    install_guard(GlobalStateSource().make_guard(add))
