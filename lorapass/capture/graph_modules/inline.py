"""Copy a module's graph, with the graphs that it calls opened in place.

Those are the submodules of an unflattened program, and export's `no_grad` and `autocast` regions.
"""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.export._unlift import _get_codegen
from torch.export.unflatten import InterpreterModule, InterpreterModuleDispatcher, UnflattenedModule

from lorapass.errors import ModelError
from lorapass.utils.wrapped_models import is_within, joined

# The submodules of an unflattened program. A dispatcher has one graph for each of its calls.
UNFLATTENED_PARTS = (InterpreterModule, InterpreterModuleDispatcher)
# `layer@1` is the second call of `layer`.
CALL_NUMBER = re.compile(r"@\d+")
# For each kind of region, how many settings come before its graph and that graph's arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


class Inliner:
    """Builds the flat `graph` of `root`, and leaves the graphs that it reads as they are."""

    def __init__(self, root: Any) -> None:
        self.graph = fx.Graph()
        self._calls = Counter[str]()
        self._root = root
        inputs = [self.graph.node_copy(node) for node in root.graph.find_nodes(op="placeholder")]
        self.graph.output(self._inline(root.graph, "", inputs, {}))
        self.graph.set_codegen(_codegen_of(root))

    def unused_modules(self) -> set[str]:
        """The paths of the inlined modules of which the flat graph reads nothing."""
        read = [str(node.target) for node in self.graph.find_nodes(op="get_attr")]
        return {path for path in self._calls if not any(is_within(each, path) for each in read)}

    def _inline(
        self, graph: fx.Graph, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        inputs = graph.find_nodes(op="placeholder")
        copies = dict(zip(inputs, args, strict=False))
        copies |= {node: kwargs[node.target] for node in inputs[len(args) :]}
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = self._copy(node, path, copies)
        return fx.map_arg(graph.output_node().args[0], copies.__getitem__)

    def _copy(self, node: fx.Node, path: str, copies: Mapping[fx.Node, Any]) -> Any:
        args: Any = fx.map_arg(node.args, copies.__getitem__)
        kwargs = fx.map_arg(node.kwargs, copies.__getitem__)
        is_item = node.target is operator.getitem and isinstance(args[1], int)
        if is_item and isinstance(args[0], tuple | list):  # One result of an inlined graph.
            return args[0][args[1]]
        if getattr(node.target, "__name__", "") in _REGIONS:
            return self._region(getattr(node.target, "__name__", ""), args)
        target = node.target
        if node.op == "get_attr" and str(target).startswith("_spec_"):
            return self._pytree_spec(node)
        if node.op in ("get_attr", "call_module"):
            target = joined(path, str(target))
        if node.op == "call_module":
            if target == "_guards_fn":  # Its conditions are checked before the graph runs.
                return None
            if isinstance(module := self._root.get_submodule(target), UNFLATTENED_PARTS):
                return self._inline(
                    self._next_graph(module, str(target)), str(target), args, kwargs
                )
        target = CALL_NUMBER.sub("", target) if node.op == "get_attr" else target  # type: ignore[arg-type]
        copy = self.graph.create_node(node.op, target, args, kwargs, node.name)
        copy.meta = dict(node.meta)
        return copy

    def _pytree_spec(self, node: fx.Node) -> fx.Node:
        """Read from the root the structure of a call's arguments, which only that call holds."""
        name = f"_structure_{len(self.graph.nodes)}"
        vars(self._root)[name] = getattr(node.graph.owning_module, str(node.target))
        return self.graph.create_node("get_attr", name)

    def _next_graph(self, module: Any, path: str) -> fx.Graph:
        if _has_hooks(module):
            raise ModelError(
                f"{path} has a hook, but lorapass joins an unflattened program's submodules into "
                "one graph: register the hook on the model before exporting it"
            )
        calls = module.call_modules() if hasattr(module, "call_modules") else [module]
        self._calls[path] += 1
        return calls[(self._calls[path] - 1) % len(calls)].graph

    def _region(self, name: str, args: Sequence[Any]) -> Any:
        settings, (body, *inputs) = tuple(args[: _REGIONS[name]]), args[_REGIONS[name] :]
        if name == "wrap_with_autocast":
            state, leave = self.graph.call_function(_enter_autocast, settings), _exit_autocast
        else:
            state, leave = (
                self.graph.call_function(torch.is_grad_enabled),
                torch._C._set_grad_enabled,
            )
            self.graph.call_function(leave, settings)
        results = self._inline(self._root.get_submodule(body.target).graph, body.target, inputs, {})
        self.graph.call_function(leave, (state,))
        self._calls[body.target] += 1
        self.graph.erase_node(body)
        return results


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _codegen_of(root: Any) -> Any:
    """What turns the arguments of `forward` into the graph's inputs, and its results back."""
    if not isinstance(root, UnflattenedModule):
        return root.graph._codegen
    signature: Any = root.module_call_graph[0].signature
    return _get_codegen(signature.in_spec, signature.out_spec, signature.forward_arg_names)
