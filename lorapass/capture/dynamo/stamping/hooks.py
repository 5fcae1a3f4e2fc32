"""Connect a `Stamper` to Dynamo."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, compare_op_handlers
from torch._dynamo.variables import (
    TensorVariable,
    UnspecializedNNModuleVariable,
    builtin,
    object_protocol,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.dicts import SideEffectsProxyDict
from torch._dynamo.variables.hashable import HashableTracker

from lorapass.capture.dynamo.patching import wrapped
from lorapass.capture.dynamo.stamping.backend import compile_flat
from lorapass.capture.dynamo.stamping.history import History
from lorapass.capture.dynamo.stamping.stamper import Stamper


@contextlib.contextmanager
def stamping() -> Iterator[None]:
    """Within it, Dynamo stamps repeated modules, and its backend gets flat graphs."""
    # Dynamo starts anew, with another output, when it finds a graph break.
    stampers: dict[int, Stamper] = {}

    def stamper_of(output: Any) -> Stamper:
        if id(output) not in stampers:
            stampers[id(output)] = Stamper(output)
        return stampers[id(output)]

    def call(original: Any, callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return stamper_of(tx.output).call(original, callee, tx, args, kwargs)

    def read(original: Any, builder: Any, value: Any) -> Any:
        stamper_of(builder.tx.output).history.note_read(builder.source, value)
        return original(builder, value)

    def change(original: Any, effects: Any, variable: Any, *attribute: Any, **kwargs: Any) -> Any:
        history = stamper_of(effects.output_graph_weakref()).history
        history.note_change(variable, sets_attribute=bool(attribute))
        return original(effects, variable, *attribute, **kwargs)

    def read_values(original: Any, tensor: Any) -> Any:
        # No guard covers the numbers in a tensor.
        stamper_of(tensor.proxy.tracer.output_graph).history.forget_state()
        return original(tensor)

    def compile_graph(
        original: Any, output: Any, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        backend, history = output.compiler_fn, stamper_of(output).history
        output.compiler_fn = lambda *graph: compile_flat(backend, history, *graph)
        try:
            return original(output, module, inputs)
        finally:
            output.compiler_fn = backend

    with (
        wrapped(UnspecializedNNModuleVariable, "call_function", call),
        wrapped(VariableBuilder, "_call_impl", read),
        wrapped(SideEffects, "mutation", change),
        wrapped(SideEffects, "store_attr", change),
        wrapped(TensorVariable, "get_real_value", read_values),
        wrapped(OutputGraph, "call_user_compiler", compile_graph),
        _noting_questions(lambda: stamper_of(InstructionTranslator.current_tx().output).history),
    ):
        yield


@contextlib.contextmanager
def _noting_questions(history: Callable[[], History]) -> Iterator[None]:
    """Tell the current history what Dynamo answers without a guard, as for `self is last`."""

    def is_operator(original: Any, tx: Any, operands: Any, kwargs: Any) -> Any:
        result = original(tx, operands, kwargs)
        history().note_identities(*operands)
        return result

    def compare(original: Any, left: Any, right: Any) -> Any:
        result = original(left, right)
        history().note_identities(left, right)
        return result

    def use_as_key(original: Any, key: Any, variable: Any) -> None:
        original(key, variable)
        if variable.source is not None:
            history().note_identities(variable)

    def look_up(original: Any, attributes: Any, *key: Any) -> Any:
        history().note_lookup(attributes.item, attributes._maybe_unwrap_key(*key) if key else None)
        return original(attributes, *key)

    operators = {
        name: functools.partial(is_operator, compare_op_handlers[name]) for name in ("is", "is not")
    }
    with (
        mock.patch.dict(compare_op_handlers, operators),
        wrapped(builtin, "vt_identity_compare", compare),
        wrapped(object_protocol, "vt_identity_compare", compare),
        wrapped(HashableTracker, "__init__", use_as_key),
        wrapped(SideEffectsProxyDict, "__contains__", look_up),
        wrapped(SideEffectsProxyDict, "__iter__", look_up),
        wrapped(SideEffectsProxyDict, "__len__", look_up),
    ):
        yield
