"""The backend for a user's own `torch.compile` of a bound model."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from lorapass.capture import transformers_calls
from lorapass.capture.dynamo import break_reason
from lorapass.errors import ModelError
from lorapass.execution.compiled_model import CompiledModel
from lorapass.execution.fp16_weights import closed_to_gradients

_NO_TRIAL = "under your own torch.compile, except by lorapass.step"
_BREAK = "gradients leave a graph of your own torch.compile, as at a graph break"
_REMEDY = "cast it to bf16 or fp32, use autocast with a GradScaler, or use lorapass.transform"


class OuterBackend:
    """What `lorapass.backend` returns. It holds the model weakly, as Dynamo's caches keep it."""

    __name__ = "lorapass"

    def __init__(self, compiled: CompiledModel) -> None:
        self._reference = weakref.ref(compiled)
        transformers_calls.adopt_checkpointing(compiled.model)
        transformers_calls.prepare_router_outputs(compiled.model, {})
        compiled.traces.prepare(compiled.device, user_compiles=True)

    @property
    def _compiled(self) -> CompiledModel:
        if (compiled := self._reference()) is None:
            raise ModelError("this backend was made for a model that no longer exists")
        return compiled

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = self._compiled.traces.rewriter(module, inputs)
        ends_in_break = break_reason(module) is not None

        def run(*values: Any) -> Any:
            # Weights are shards, and differ by rank. The batch is what has rows and tokens.
            batch = [v for v in values if type(v) is Tensor and v.ndim > 1]
            compiled = self._compiled
            int8 = (
                contextlib.nullcontext()
                if compiled.is_in_step
                else compiled.int8.without_trial(compiled.device, _NO_TRIAL)
            )
            with compiled.one_call(batch), int8:
                if not compiled.has_unscaled_fp16():
                    return graph(*values)
                # Where Dynamo gives up on a function, its modules' graphs end in no break.
                results = graph(*closed_to_gradients(values, _BREAK, _REMEDY))
                return closed_to_gradients(results, _BREAK, _REMEDY) if ends_in_break else results

        return run
