"""What a graph holds as constants, where a module follows `train()`, `eval()` and `to()`."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from lorapass.passes.ir.ops import op_name
from lorapass.runtime.core.tensor_type import HALF_DTYPES

# An empty buffer, which has the device and the dtype of the weights wherever they are moved.
_LIKE_WEIGHTS = "_like_weights"
_DROPOUTS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
}


def follow_training_mode(graph: fx.Graph) -> None:
    """Let the dropout and batch norms that were captured in training follow `self.training`."""
    training = _at_the_top(graph, "get_attr", "training")
    for node in list(graph.nodes):
        name = op_name(node).removesuffix("_")
        if name in _DROPOUTS and _argument(node, 2, "training") is True:
            _set_argument(node, 2, "training", training)
        elif name == "batch_norm" and _argument(node, 5, "training") is True:
            if _argument(node, 3 if node.target is torch.batch_norm else 1, "running_mean"):
                _set_argument(node, 5, "training", training)
        elif name == "add" and _counts_batches(node):
            node.update_arg(1, _scaled(node, 1, training))
        elif name == "attention" and (rate := _argument(node, 4, "dropout_p")):
            _set_argument(node, 4, "dropout_p", _scaled(node, rate, training))
    if not training.users:
        graph.erase_node(training)


def remove_dropout(module: fx.GraphModule) -> None:
    """Set to zero the rate of every dropout in the module's own graph."""
    for node in module.graph.nodes:
        if op_name(node).removesuffix("_") in _DROPOUTS:
            _set_argument(node, 1, "p", 0.0)
        elif op_name(node) == "attention":
            _set_argument(node, 4, "dropout_p", 0.0)
    module.recompile()


def follow_weights(module: nn.Module, graph: fx.Graph) -> None:
    """Let the graph's mentions of the weights' device and half-precision dtype follow them.

    lorapass analyses a copy on the CPU, and `precision="fp32"` widens the weights.
    """
    weights = (each for each in module.parameters() if each.is_floating_point())
    if (largest := max(weights, key=torch.numel, default=None)) is None:
        return
    module.register_buffer(_LIKE_WEIGHTS, largest.new_empty(0), persistent=False)
    like = _at_the_top(graph, "get_attr", _LIKE_WEIGHTS)
    for name in ("device", "dtype") if largest.dtype in HALF_DTYPES else ("device",):
        with graph.inserting_after(like):
            read = graph.call_function(getattr, (like, name))
        _replace_constant(graph, getattr(largest, name), read)


def _replace_constant(graph: fx.Graph, constant: Any, read: fx.Node) -> None:
    def replaced(value: Any) -> Any:
        return read if type(value) is type(constant) and value == constant else value

    for node in _ops_outside_autocast(graph):
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), replaced)


def _ops_outside_autocast(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if op_name(node) != "_enter_autocast")


def _counts_batches(node: fx.Node) -> bool:
    counter = str(getattr(node.args[0], "target", ""))
    return counter.endswith("num_batches_tracked") and node.args[1:] == (1,)


def _scaled(before: fx.Node, value: Any, training: fx.Node) -> fx.Node:
    """A node for `value` in training, and for zero otherwise."""
    with before.graph.inserting_before(before):
        return before.graph.call_function(operator.mul, (value, training))


def _at_the_top(graph: fx.Graph, op: str, target: str) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.create_node(op, target)


def _argument(node: fx.Node, index: int, name: str) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name)


def _set_argument(node: fx.Node, index: int, name: str, value: Any) -> None:
    if index < len(node.args):
        node.update_arg(index, value)
    else:
        node.update_kwarg(name, value)
