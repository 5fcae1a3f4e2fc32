"""Find the graph modules in a model and normalize them, in a way that can be undone."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.export.unflatten import InterpreterModule, UnflattenedModule

from lorapass.capture.graph_modules.inline import CALL_NUMBER, UNFLATTENED_PARTS, Inliner
from lorapass.capture.graph_modules.inputs import RecordedInputs
from lorapass.capture.graph_modules.layers import (
    join_aliases,
    mark_attention,
    read_own_weights,
    restore_layers,
)
from lorapass.capture.graph_modules.modes import follow_training_mode, follow_weights
from lorapass.capture.graph_modules.module import NormalizedGraphModule, code_meta, make_normalized
from lorapass.capture.graph_modules.recompose import recompose
from lorapass.capture.graph_modules.respell import is_aten, respell

# What export keeps on its modules. It holds fake tensors, or refuses `train()` and `eval()`.
_EXPORT_STATE = (
    *("train", "eval", "graph", "graph_module", "graph_signature", "module_call_graph", "ivals"),
    *("input_placeholders", "range_constraints", "_call_modules", "shape_env"),
    *("process_forward_inputs", "flat_args_adapter"),
)


def is_graph_module(module: Any) -> bool:
    """Whether it comes from `symbolic_trace`, `torch.export` or `torch.export.unflatten`."""
    return isinstance(module, fx.GraphModule | UnflattenedModule | InterpreterModule)


@contextlib.contextmanager
def normalized(model: nn.Module, keep: bool = True) -> Iterator[None]:
    """Normalize the model's graph modules in place. An error undoes that, as does `keep=False`."""
    if not any(map(_needs_normalizing, model.modules())):
        yield
        return
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restorer_of(module))
        # Outermost first: each takes in some of the graph modules below it.
        while (found := next(filter(_needs_normalizing, model.modules()), None)) is not None:
            _normalize(found)
        yield
        if keep:
            undo.pop_all()


def normalized_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """`copy.deepcopy(model, memo)`, with graph modules normalized. torch's copy of one is lossy."""
    with normalized(model, keep=False):
        return copy.deepcopy(model, memo)


def _needs_normalizing(module: nn.Module) -> bool:
    return is_graph_module(module) and not isinstance(module, NormalizedGraphModule)


def _normalize(module: Any) -> None:
    inliner = Inliner(module)
    graph, inputs = inliner.graph, RecordedInputs.of(module, inliner.graph)
    _drop_export_state(module, inliner.unused_modules())
    join_aliases(module)
    read_own_weights(module, graph)
    mark_attention(module, graph)
    if any(map(is_aten, graph.nodes)):
        is_functional = all(map(_is_functional, graph.nodes))
        respell(graph)
        recompose(graph, is_functional)
        follow_weights(module, graph)
    restore_layers(module, graph)
    if module.training:
        follow_training_mode(graph)
    for node in graph.nodes:
        node.meta = code_meta(node)
    make_normalized(module, graph, inputs)


def _is_functional(node: Any) -> bool:
    """Whether it depends on no strides, and writes at most to an input or a buffer, at the end."""
    if node.target is torch.ops.aten.copy_.default:
        is_last = node.next.op == "output" or node.next.target is node.target
        return is_last and node.args[0].op in ("placeholder", "get_attr")
    if schema := getattr(node.target, "_schema", None):
        return not schema.is_mutable and "strided" not in schema.name
    return node.op not in ("call_module", "call_method")


def _drop_export_state(root: Any, unused: Collection[str]) -> None:
    """Leave bare modules with the weights, and nothing of how export ran and checked them."""
    for path, module in reversed(list(root.named_modules(remove_duplicate=False))):
        parent, _, name = path.rpartition(".")
        is_region = path in unused and isinstance(module, fx.GraphModule)
        if is_region or path == "_guards_fn" or CALL_NUMBER.search(name):
            root.get_submodule(parent)._modules.pop(name, None)
        elif path and isinstance(module, UNFLATTENED_PARTS) and _is_inlined(root, parent):
            module.__class__ = nn.Module  # type: ignore[assignment]
            _forget(vars(module), _EXPORT_STATE)
    _forget(vars(root), _EXPORT_STATE)
    root.meta = {}
    # `symbolic_trace` keeps its constants as buffers, which the original model's state lacks.
    constants = (name for name in root._buffers if name.startswith("_tensor_constant"))
    root._non_persistent_buffers_set.update(constants)
    hooks = {**root._forward_pre_hooks, **root._forward_hooks}
    exports = [
        key for key, h in hooks.items() if getattr(h, "__module__", "") == "torch.export._unlift"
    ]
    _forget(root._forward_pre_hooks, exports)
    _forget(root._forward_hooks, exports)


def _is_inlined(root: nn.Module, path: str) -> bool:
    """False within a module of the user's that was swapped in, which calls its parts itself."""
    module = root.get_submodule(path)
    is_bare = type(module) is nn.Module or isinstance(module, UNFLATTENED_PARTS)
    return not path or (is_bare and _is_inlined(root, path.rpartition(".")[0]))


def _forget(table: dict[Any, Any], keys: Iterable[Any]) -> None:
    for key in keys:
        table.pop(key, None)


def _restorer_of(module: nn.Module) -> Callable[[], None]:
    """A function that gives the module its present class, attributes, children and hooks again."""
    cls = type(module)
    tables = [vars(module), *(v for v in vars(module).values() if isinstance(v, dict | set))]
    contents = [table.copy() for table in tables]

    def restore() -> None:
        module.__class__ = cls
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)

    return restore
