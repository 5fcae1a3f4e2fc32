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
from lorapass.utils.text import first_line

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


class TraceError(Exception):
    """Dynamo failed. The model may still run without it."""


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
        self._compiled = torch.compile(own, backend=backend, fullgraph=whole, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_with_dynamic_sizes, args))
        kwargs = {name: _with_dynamic_sizes(value) for name, value in kwargs.items()}
        try:
            # A graph that raises within the model's own `no_grad` would leave gradients off.
            with (
                torch._dynamo.config.patch(trace_settings()),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                return self._compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, LorapassError):
                raise cause from None
            raise TraceError(first_line(cause)) from error


def _with_dynamic_sizes(value: Any) -> Any:
    """Trace for any number of rows and tokens at once, rather than after the first change."""
    if type(value) is not Tensor or value.requires_grad:
        return value
    alias = value.detach()
    features = 1 if value.is_floating_point() else 0
    for dim in range(min(2, value.ndim - features)):
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias
