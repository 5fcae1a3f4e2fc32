"""Work that Dynamo does at each trace, and that no result of ours depends on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import unpack_iterable
from torch._dynamo.variables import SliceVariable, TupleVariable, UserDefinedObjectVariable

from lorapass.capture.dynamo.patching import replaced, wrapped
from lorapass.utils.collector import without_garbage_collection


@contextlib.contextmanager
def without_overhead() -> Iterator[None]:
    """Leave that work out of one trace."""
    with (
        without_garbage_collection(),
        wrapped(SubgraphTracer, "_maybe_preserve_original_meta", _without_stack_trace),
        wrapped(UserDefinedObjectVariable, "mp_subscript_impl", _slicing_cheaply),
        wrapped(fx.Graph, "create_node", _without_search_for_sizes),
        # A header for a log line, for which each source file is tokenized.
        replaced(InstructionTranslatorBase, "get_line_of_code_header", lambda *_, **__: ""),
        # The names of all weights below each module, for torch.export.
        replaced(OutputGraph, "add_fqn_info_for_inlined_modules", lambda *_: None),
        # It pays only for repeated layers, which are stamped.
        torch._dynamo.config.patch(fake_tensor_cache_enabled=False),
    ):
        yield


def _without_stack_trace(original: Any, tracer: Any, tx: Any, node: Any) -> None:
    original(tracer, tx, node)
    node.meta.setdefault("stack_trace", "")


def _without_search_for_sizes(
    original: Any,
    graph: fx.Graph,
    op: str,
    target: Any,
    args: Any = None,
    kwargs: Any = None,
    name: str | None = None,
    type_expr: Any = None,
) -> fx.Node:
    """Give a node its arguments afterwards. FX would search them all, only for a warning."""
    if getattr(graph.owning_module, "_create_node_hooks", None):  # They read the arguments.
        return original(graph, op, target, args, kwargs, name, type_expr)
    node = original(graph, op, target, None, None, name, type_expr)
    node._update_args_kwargs(args or (), kwargs or {})
    return node


def _slicing_cheaply(original: Any, holder: Any, tx: Any, key: Any) -> Any:
    """For `for layer in layers[:n]`, give the layers without tracing a new list's construction."""
    is_slice = type(holder.value) is torch.nn.ModuleList and isinstance(key, SliceVariable)
    if is_slice and key.is_python_constant() and _is_only_iterated(tx):
        return TupleVariable(unpack_iterable(tx, holder)[key.as_python_constant()])
    return original(holder, tx, key)


def _is_only_iterated(tx: Any) -> bool:
    """Whether the result of this instruction goes straight to a loop or to `enumerate`."""
    following = tx.instructions[tx.instruction_pointer]
    if following.opname in ("PRECALL", "CALL") and following.arg == 1:
        return any(getattr(each, "fn", None) is enumerate for each in tx.stack[-2:])
    return following.opname == "GET_ITER"
