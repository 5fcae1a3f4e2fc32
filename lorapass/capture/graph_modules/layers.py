"""Give a graph's weights back to their layers.

A graph reads `a.b.weight` from a bare `nn.Module`. Where it recorded that `a.b` was a linear or an
embedding, that module becomes one again and the graph calls it. Targets, adapter dropout and PEFT's
files then see the layers of the original model.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from lorapass.capture.graph_modules.inline import CALL_NUMBER
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import op_name

# An attribute of the bare module that an `nn.MultiheadAttention` has become.
WAS_ATTENTION = "_was_multihead_attention"


class Conv1D(nn.Module):
    """GPT-2's linear, whose weight is `[in, out]`, on flattened tokens. `nf` counts its outputs."""

    weight: Tensor
    bias: Tensor
    nf: int

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


def join_aliases(root: nn.Module) -> None:
    """Make one module again of one that has several names. Export leaves a copy under each.

    Such copies hold the very same tensors. With only one, they may as well be two tied layers.
    """
    _tie_again(root)
    first: dict[frozenset[tuple[str, int]], nn.Module] = {}
    for path, module in list(root.named_modules()):
        is_bare = all(type(part) is nn.Module for part in module.modules())
        if path and is_bare and len(list(module.parameters())) > 1:
            one = first.setdefault(frozenset(_tensors_in(module)), module)
            root.get_submodule(_owner(path))._modules[path.rpartition(".")[2]] = one


def _tensors_in(module: nn.Module) -> Iterator[tuple[str, int]]:
    """The path and the identity of each of its parameters, buffers and constants."""
    for path, part in module.named_modules(remove_duplicate=False):
        for name, value in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}", id(value)


def read_own_weights(root: nn.Module, graph: fx.Graph) -> None:
    """Let each layer read a tied weight under its own path. A graph has one path for them all."""
    parameters = dict(root.named_parameters(remove_duplicate=False))
    paths = defaultdict(list)
    for path, parameter in parameters.items():
        paths[id(parameter)].append(path)
    for node in graph.find_nodes(op="get_attr"):
        tied = paths[id(parameters.get(node.target))]
        for user in list(node.users) if len(tied) > 1 else ():
            own = next((path for path in tied if _runs_in(user, _owner(path))), node.target)
            if own != node.target:
                with graph.inserting_before(node):
                    read = graph.create_node("get_attr", own)
                read.meta = dict(node.meta)
                user.replace_input_with(node, read)


def _tie_again(root: nn.Module) -> None:
    """A program that was saved and loaded has separate parameters on one memory for a tie."""
    first: dict[Any, nn.Parameter] = {}
    for module in root.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            if type(each) is nn.Parameter and each.layout == torch.strided and each.data_ptr():
                view = each.data_ptr(), each.shape, each.stride(), each.dtype
                module._parameters[name] = first.setdefault(view, each)


def restore_layers(root: nn.Module, graph: fx.Graph) -> None:
    """Replace each op that was a layer's `forward` by a call of that layer."""
    restored: dict[str, tuple[type, dict[str, Any]]] = {}
    for node in list(graph.nodes):
        if (found := _as_layer_call(node)) is None:
            continue
        cls, x, weight, bias, options = found
        if getattr(weight, "op", "") != "get_attr" or not weight.target.endswith(".weight"):
            continue
        module = root.get_submodule(path := _owner(weight.target))
        if not _is_whole_layer(module, path, bias) or not _was_layer(node, path, cls):
            continue
        # One module cannot stand for calls that differ.
        if restored.setdefault(path, (cls, options)) == (cls, options):
            node.op, node.target, node.args, node.kwargs = "call_module", path, (x,), {}
    for path, (cls, options) in restored.items():
        _become(root.get_submodule(path), cls, options)
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)


def mark_attention(root: nn.Module, graph: fx.Graph) -> None:
    """Mark each module that was an `nn.MultiheadAttention`, whose code the graph has opened."""
    for node in graph.find_nodes(op="get_attr"):
        path = _owner(str(node.target))
        if path and any(_was_attention(user, path) for user in node.users):
            vars(root.get_submodule(path))[WAS_ATTENTION] = True


def _was_attention(node: fx.Node, path: str) -> bool:
    return _runs_in(node, path) and _recorded_class(node) is nn.MultiheadAttention


def _as_layer_call(node: fx.Node) -> tuple[type, Any, Any, Any, dict[str, Any]] | None:
    """The class of layer that computes this op, and its input, weight, bias and options."""
    if node.target is F.embedding:
        call = inspect.signature(F.embedding).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        options = call.arguments
        return nn.Embedding, options.pop("input"), options.pop("weight"), None, options
    if node.target is F.linear:
        linear = operands(node)
        return nn.Linear, linear.x, linear.other, linear.bias, {}
    if op_name(node) == "addmm" and not node.kwargs:
        return Conv1D, node.args[1], node.args[2], node.args[0], {}
    return None


def _is_whole_layer(module: nn.Module, path: str, bias: Any) -> bool:
    """Whether it is a bare module with a matrix, and with no bias but the op's."""
    weight = module._parameters.get("weight")
    if type(module) is not nn.Module or weight is None or weight.ndim != 2:
        return False
    if bias is None:
        return not hasattr(module, "bias")
    return getattr(bias, "op", "") == "get_attr" and bias.target == f"{path}.bias"


def _was_layer(node: fx.Node, path: str, cls: type) -> bool:
    """Whether the op ran in the module at `path`, and that was a `cls`, as far as is recorded."""
    if not node.meta.get("nn_module_stack"):
        return cls is not Conv1D
    if (recorded := _recorded_class(node)) is None:
        return cls is not Conv1D and _runs_in(node, path)
    return _runs_in(node, path) and any(base.__name__ == cls.__name__ for base in recorded.__mro__)


def _recorded_class(node: fx.Node) -> type | None:
    """The class of the innermost module that was running. None if its code is not loaded."""
    recorded = next(reversed(node.meta["nn_module_stack"].values()))[1]
    if isinstance(recorded, str):
        module, _, name = recorded.rpartition(".")
        recorded = getattr(sys.modules.get(module), name, None)
    return recorded if isinstance(recorded, type) else None


def _runs_in(node: fx.Node, path: str) -> bool:
    """Whether the innermost module that was running is the one at `path`."""
    stack = node.meta.get("nn_module_stack")
    innermost = CALL_NUMBER.sub("", next(reversed(stack.values()))[0]) if stack else ""
    # The record starts at the root of the exported model, of which the graph may be a part.
    return f".{innermost}".endswith(f".{path}")


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


def _become(module: Any, cls: type, options: dict[str, Any]) -> None:
    rows, cols = module.weight.shape
    module.__class__ = cls
    if cls is nn.Embedding:
        vars(module).update(options, num_embeddings=rows, embedding_dim=cols)
    elif cls is nn.Linear:
        vars(module).update(out_features=rows, in_features=cols)
        if not hasattr(module, "bias"):
            module.register_parameter("bias", None)
    else:
        module.nf = cols
