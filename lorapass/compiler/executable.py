"""A finished program as a Python function."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from lorapass.passes.ir.program import Program

Executable = Callable[..., Any]
Interpreter = Callable[[fx.GraphModule], Executable]

_interpreter = contextvars.ContextVar[Interpreter | None]("interpreter", default=None)


def executable(program: Program) -> Executable:
    """The function from the graph's inputs, in their order, to its results."""
    module = fx.GraphModule(program.module, program.graph)

    def run(*inputs: Any) -> Any:
        interpreter = _interpreter.get()
        return module.forward(*inputs) if interpreter is None else interpreter(module)(*inputs)

    return run


@contextlib.contextmanager
def interpreting_graphs(interpreter: Interpreter) -> Iterator[None]:
    """Within it, each compiled graph runs as `interpreter(module)(*inputs)`, with no new trace."""
    token = _interpreter.set(interpreter)
    try:
        yield
    finally:
        _interpreter.reset(token)
