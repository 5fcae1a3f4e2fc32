"""Copy nodes into a flat graph, with each stamp replaced by the nodes that it stands for."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._guards import Source
from torch.fx._lazy_graph_module import _make_graph_module

from lorapass.capture.dynamo.stamping.conditions import Conditions
from lorapass.capture.dynamo.stamping.examples import Renewal
from lorapass.capture.dynamo.stamping.paths import Path, expression

# As in a node's `nn_module_stack`: the name and class of each module, by its id.
ModuleStack = dict[str, tuple[str, type]]
STAMP = "lorapass_stamp"


class Weight(NamedTuple):
    """A tensor that a module holds. `order` sorts it among the graph's inputs."""

    path: Path
    tensor: Tensor
    order: tuple[Any, ...]


@dataclass
class Template:
    """The flat graph of one module's call, and what another module needs to get a copy.

    `arguments` and `weights` are placeholders of `graph`. `outside` has, for its other
    placeholders, the node of Dynamo's graph that each copy reads. `stack` is the module stack
    of the call.
    """

    root: Path
    stack: ModuleStack
    graph: fx.Graph
    subgraphs: Mapping[str, nn.Module]
    arguments: Mapping[int, fx.Node]
    outside: Mapping[fx.Node, fx.Node]
    weights: Mapping[fx.Node, Weight]
    results: Sequence[fx.Node]
    conditions: Conditions
    matches: Callable[[nn.Module, Any, Any], bool]
    weights_of: Callable[[nn.Module], list[Tensor]]


@dataclass
class Stamp:
    """A call that gets a template's nodes. `module_ids` maps the template's modules to its own."""

    template: Template
    module: nn.Module
    source: Source
    root: Path
    stack: ModuleStack
    module_ids: Mapping[str, str]
    renewal: Renewal
    order: tuple[Any, ...]

    def move_stack(self, stack: ModuleStack) -> ModuleStack:
        """The module stack of a template's node, as it would be in this call."""
        old_name = _last(self.template.stack)[1][0]
        key, (name, _) = _last(self.stack)
        repeat = key[len(key.partition("@")[0]) :]
        moved = dict(self.stack)
        for key, (inner, kind) in list(stack.items())[len(self.template.stack) :]:
            number, at, count = key.partition("@")
            key = self.module_ids.get(number, number) + (repeat or at + count)
            moved[key] = inner.replace(old_name, name, 1), kind
        return moved


def _last(stack: ModuleStack) -> tuple[str, tuple[str, type]]:
    return next(reversed(stack.items()))


def stamp(*inputs: Any) -> Any:
    """The target of a stamp's node, which never runs."""
    raise AssertionError("a stamp was left in a graph")


class FlatGraph:
    """A graph that is being filled with copies of Dynamo's nodes.

    `known` has the path and the placeholder of each tensor that is an input of Dynamo's graph, by
    its id. `take` makes the placeholder for a node that is not among the copied ones.
    """

    def __init__(
        self,
        subgraphs: Mapping[str, nn.Module],
        known: Mapping[int, tuple[Path, fx.Node]],
        take: Callable[[fx.Node], fx.Node],
    ) -> None:
        self.graph = fx.Graph()
        self.subgraphs: dict[str, nn.Module] = {}
        self.copies: dict[fx.Node, Any] = {}
        self.stamps: list[Stamp] = []
        # The stamps' tensors that no input has yet, and the pairs of paths that share one.
        self.weights: dict[fx.Node, Weight] = {}
        self.aliases: list[tuple[Path, Path]] = []
        self._dynamo_subgraphs, self._known, self._take = subgraphs, known, take
        self._placeholders: dict[int, fx.Node] = {}
        self._last_placeholder: fx.Node | None = None
        self._sizes: dict[Any, fx.Node] = {}

    def add(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            source = node.args[0] if node.target is operator.getitem else None
            if node.target is stamp:
                self.copies[node] = self._expand(node.meta[STAMP], node)
            elif isinstance(source, fx.Node) and source.target is stamp:
                self.copies[node] = self.copies[source][node.args[1]]
            else:
                self.copies[node] = self._copy(node, self.copy_of, self._dynamo_subgraphs)

    def copy_of(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self._take(node)
        return self.copies[node]

    def placeholder(self, name: str, meta: Mapping[str, Any]) -> fx.Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self._last_placeholder = self.graph.create_node("placeholder", name, name=name)
        node.target, node.meta = node.name, dict(meta)
        return node

    def _expand(self, call: Stamp, node: fx.Node) -> list[fx.Node]:
        template, inputs = call.template, iter(node.args)
        self.stamps.append(call)
        copies = {
            own: self.copy_of(next(inputs))  # type: ignore[arg-type]
            for own in (*template.arguments.values(), *template.outside)
        }
        tensors = template.weights_of(call.module)
        for (own, weight), tensor in zip(template.weights.items(), tensors, strict=True):
            path = call.root + weight.path[len(template.root) :]
            copies[own] = self._weight(Weight(path, tensor, (*call.order, weight.order)), own)
            call.renewal.replace(own.meta["example_value"], copies[own].meta["example_value"])
        stacks: dict[tuple[str, ...], ModuleStack] = {}

        def move(meta: dict[str, Any]) -> None:
            if "example_value" in meta:
                meta["example_value"] = call.renewal(meta["example_value"])
            if len(stack := meta.get("nn_module_stack", ())) >= len(template.stack):
                if (key := tuple(stack)) not in stacks:
                    stacks[key] = call.move_stack(stack)
                meta["nn_module_stack"] = stacks[key]

        for own in template.graph.nodes:
            if own.op not in ("placeholder", "output"):
                copies[own] = self._copy(own, copies.__getitem__, template.subgraphs, move)
        return [copies[result] for result in template.results]

    def _weight(self, weight: Weight, like: fx.Node) -> fx.Node:
        if (key := id(weight.tensor)) in self._known:
            path, node = self._known[key]
            node = self.copy_of(node)
        elif key in self._placeholders:
            node = self._placeholders[key]
            path = self.weights[node].path
        else:
            name = re.sub(r"[\W_]+", "_", expression(weight.path)).lower()
            node = self.placeholder(name, {"example_value": like.meta["example_value"]})
            self._placeholders[key], self.weights[node], path = node, weight, weight.path
        if path != weight.path:
            self.aliases.append((weight.path, path))
        return node

    def _copy(
        self,
        node: fx.Node,
        copy_of: Callable[[fx.Node], fx.Node],
        subgraphs: Mapping[str, nn.Module],
        move: Callable[[dict[str, Any]], None] = lambda meta: None,
    ) -> fx.Node:
        size = node.meta.get("example_value")
        if isinstance(size, torch.SymInt) and size.node.expr in self._sizes:
            # As in any graph from Dynamo, each size is computed once.
            return self._sizes[size.node.expr]
        copy = self.graph.node_copy(node, copy_of)
        if isinstance(size, torch.SymInt):
            self._sizes[size.node.expr] = copy
        move(copy.meta)
        if node.op in ("get_attr", "call_module"):
            # Passes rewrite a subgraph in place, so each use has its own.
            part = subgraphs[str(node.target)]
            copy.target = copy.name
            is_graph = isinstance(part, fx.GraphModule)
            self.subgraphs[copy.name] = _copy_of_module(part, move) if is_graph else part
        return copy


def _copy_of_module(module: Any, move: Callable[[dict[str, Any]], None]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    parts = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        move(copies[node].meta)
        if node.op == "get_attr":
            part = getattr(module, node.target)
            is_graph = isinstance(part, fx.GraphModule)
            parts[node.target] = _copy_of_module(part, move) if is_graph else part
    copy = _make_graph_module(parts, graph)
    copy.meta.update(module.meta)
    return copy
