"""Connect a `Stamper` to Dynamo."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import TensorVariable, UnspecializedNNModuleVariable
from torch._dynamo.variables.builder import VariableBuilder

from lorapass.capture.dynamo.patching import wrapped
from lorapass.capture.dynamo.stamping.backend import compile_flat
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
    ):
        yield
