"""Insert, replace and erase nodes, keeping their types."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.infer_type import infer_type
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, value_of
from lorapass.runtime.core.traits import Trait


def call(
    before: fx.Node,
    target: Callable[..., Any] | str,
    args: Sequence[Any],
    value: Any,
    kwargs: Mapping[str, Any] | None = None,
) -> fx.Node:
    """Insert a call whose result's type you give. `insert` works that type out.

    Args:
        before: The node that the new one stands before.
        target: A function, or the name of a method of the first argument.
        args: Its operands, as nodes and constants. So are `kwargs`.
        value: The result's `TensorType`, a tuple of them, or None for what is no tensor.

    Example:
        call(node, torch.tanh, (x,), type_of(x))
    """
    fx_op = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(fx_op, target, tuple(args), dict(kwargs or {}))
    node.meta["value"] = value
    for key in ("recompute", "nn_module_stack"):
        if key in before.meta:
            node.meta[key] = before.meta[key]
    return node


def insert(before: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Insert `op(*args, **kwargs)`, with the type that the op's rule gives.

    Args:
        before: The node that the new one stands before.
        op: An `Op`, a declared function, or any function. One without a type rule is run on
            tensors that have no data, to see what it gives.
        args: Its operands, as nodes and constants. So are `kwargs`.

    Example:
        replace(node, insert(node, SquaredRelu(), operands(node).x))
    """
    node = call(before, op, args, None, kwargs)
    node.meta["value"] = infer_type(node)
    return node


def item(before: fx.Node, source: fx.Node, index: int) -> fx.Node:
    """Insert `source[index]`, for a tuple."""
    return call(before, operator.getitem, (source, index), value_of(source)[index])


def cast(before: fx.Node, source: fx.Node, dtype: torch.dtype) -> fx.Node:
    """A node for `source` as `dtype`: itself, or a cast that is inserted."""
    if type_of(source).dtype == dtype:
        return source
    return call(before, "to", (source, dtype), type_of(source).but(dtype=dtype))


def copy_input(node: fx.Node, **options: Any) -> None:
    """Let an op that might return its first tensor, or a view of that, work on a clone."""
    source, result = tensor_inputs(node)[0], type_of(node)
    copied = type_of(source).but(requires_grad=result.requires_grad, mutated=result.mutated)
    node.replace_input_with(source, call(node, "clone", (source,), copied, options))


def after(node: fx.Node) -> fx.Node:
    """The node to insert before, so as to stand right behind `node`, in its gradient mode."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


def replace(old: fx.Node, new: fx.Node) -> None:
    """Let every reader of `old` read `new`, and erase `old`.

    Args:
        old: The node to remove.
        new: A node of the same type, which stands before the readers and does not read `old`.

    Example:
        replace(node, insert(node, SquaredRelu(), operands(node).x))
    """
    if is_tensor(old) and type_of(old).mutated and is_tensor(new):
        new.meta["value"] = dataclasses.replace(type_of(new), mutated=True)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(program: Program, also: Callable[[fx.Node], bool] = lambda node: False) -> None:
    """Erase the nodes that nothing reads and that are known to have no effect.

    Args:
        program: The program to change.
        also: Accepts further nodes, to be erased if nothing reads them.

    Example:
        erase_unused(program, also=lambda node: op_name(node) == "atan")
    """
    for node in reversed(program.nodes):
        if not node.users and (has_trait(node, Trait.PURE) or also(node)):
            program.graph.erase_node(node)


def extract(
    program: Program, nodes: Sequence[fx.Node], results: Any, first: Sequence[fx.Node] = ()
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Copy `nodes` into a module that returns `results`. Also give the nodes that it takes.

    Those begin with `first`.
    """
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    inputs = list(dict.fromkeys([*first, *(source for source in sources if source not in inside)]))
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source, placeholder in copies.items():
        placeholder.meta["value"] = value_of(source)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule(program.module, graph), inputs
