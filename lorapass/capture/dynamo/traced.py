"""A function that Dynamo traces, and whose graphs a backend replaces."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx

from lorapass.capture.dynamo.settings import set_up_dynamo, trace_settings
from lorapass.errors import LorapassError
from lorapass.notices import notice
from lorapass.utils.text import first_line

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# The versions whose internals `frames` was written for.
KNOWN_TORCH = ("2.13.", "2.14.")
_NODES_THAT_TRACE_SLOWLY = 1000
# A trace costs about as much as this many calls gain from it.
_CALLS_PER_TRACE = 50
_FREE_TRACES = 10


class TraceError(Exception):
    """Dynamo failed. The model may still run without it."""


class _NotWorthTracing(BaseException):
    """It passes through Dynamo, which would report an `Exception` as a fault of its own."""


class _Budget:
    """Counts calls and traces. It reads no clock, so that all ranks decide alike."""

    def __init__(self, is_limited: bool) -> None:
        self.calls = 0
        self._traces, self._is_limited = 0, is_limited

    def spend(self) -> None:
        if self._is_limited and self._traces >= _FREE_TRACES + self.calls // _CALLS_PER_TRACE:
            raise _NotWorthTracing
        self._traces += 1


class Traced:
    """`function`, with each graph that Dynamo finds in it replaced by what `backend` makes.

    With `whole`, a graph break is an error. `keep` picks, within the trace, what is returned.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        whole: bool = False,
        keep: Callable[[Any], Any] | None = None,
    ) -> None:
        set_up_dynamo()

        def entry(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            return output if keep is None else keep(output)

        # Dynamo caches on code objects: with its own, a model's traces are freed with it.
        own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        options: dict[str, Any] = {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            options["isolate_recompiles"] = True
        self._budget = _Budget(is_limited=not whole)
        if torch.__version__.startswith(KNOWN_TORCH):
            from lorapass.capture.dynamo.frames import FrameTracer

            backend = FrameTracer(backend, own.__code__, whole, self._budget.spend)
        else:
            backend = _telling_of_slow_traces(backend)
        self._compiled = torch.compile(own, backend=backend, fullgraph=whole, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_with_dynamic_sizes, args))
        kwargs = {name: _with_dynamic_sizes(value) for name, value in kwargs.items()}
        self._budget.calls += 1
        try:
            # A graph that raises within the model's own `no_grad` would leave gradients off.
            with (
                torch._dynamo.config.patch(trace_settings()),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                return self._compiled(*args, **kwargs)
        except _NotWorthTracing:
            reason = "the model or its arguments keep changing, so a new trace would not pay"
            raise TraceError(reason) from None
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, LorapassError):
                raise cause from None
            raise TraceError(first_line(cause)) from error


def _telling_of_slow_traces(backend: Backend) -> Backend:
    def told(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if len(module.graph.nodes) > _NODES_THAT_TRACE_SLOWLY:
            notice(
                f"with torch {torch.__version__} each layer is traced by itself, and a single row "
                f"or a loop over tokens is traced again: torch {KNOWN_TORCH[-1]}x starts sooner"
            )
        return backend(module, inputs)

    return told


def with_all_sizes_dynamic(tensor: Tensor) -> Tensor:
    """An alias for a trace that serves any size of it, but for a float's number of features."""
    alias = tensor.view_as(tensor)
    for dim in range(tensor.ndim - tensor.is_floating_point()):
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias


def _with_dynamic_sizes(value: Any) -> Any:
    """Trace for any number of rows and tokens at once, rather than after the first change."""
    if type(value) is not Tensor or value.requires_grad:
        return value
    alias = value.detach()
    features = 1 if value.is_floating_point() else 0
    for dim in range(min(2, value.ndim - features)):
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias
