"""The backend for a user's own `torch.compile` of a bound model."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from lorapass.capture import transformers_calls
from lorapass.capture.dynamo import help_other_traces
from lorapass.errors import ModelError
from lorapass.execution.compiled_model import CompiledModel

_NO_TRIAL = "under your own torch.compile, except by lorapass.step"


class OuterBackend:
    """Dynamo's caches hold on to it, so it holds the model weakly."""

    __name__ = "lorapass"

    def __init__(self, compiled: CompiledModel) -> None:
        self._reference = weakref.ref(compiled)
        transformers_calls.adopt_checkpointing(compiled.model)
        transformers_calls.prepare_router_outputs(compiled.model, {})
        compiled.prepare_tracing()
        help_other_traces()

    @property
    def _compiled(self) -> CompiledModel:
        if (compiled := self._reference()) is None:
            raise ModelError("this backend was made for a model that no longer exists")
        return compiled

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = self._compiled.rewriter(module, inputs)

        def run(*values: Any) -> Any:
            # Weights are shards, and differ by rank. The batch is what has rows and tokens.
            batch = [v for v in values if type(v) is Tensor and v.ndim > 1]
            with self._compiled.one_call(batch), self._compiled.own_int8(_NO_TRIAL):
                return graph(*values)

        return run
