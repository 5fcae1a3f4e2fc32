"""`torch.compile(model, backend="lorapass")`, for a model that keeps its own adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from lorapass.capture.dynamo import guard_global_hooks
from lorapass.compiler.compile import compile_program, program_from_dynamo, raising_when_called
from lorapass.compiler.executable import Executable
from lorapass.compiler.foreign import foreign_plan
from lorapass.compiler.local_target import traced_device
from lorapass.errors import LorapassError, PlanError
from lorapass.execution.process_settings import apply_process_settings
from lorapass.passes.ir.program import Variant

_OPTIONS = ("precision", "recompute", "passes")


def __getattr__(name: str) -> Any:
    """`backend` is the entry point. torch.compile fetches it before it traces anything."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    apply_process_settings(user_compiles=True)
    return compile_graph


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Executable:
    """The backend that torch.compile finds by our name. `options` are torch.compile's."""
    try:
        return _compile(module, inputs, dict(options or {}))
    except LorapassError as error:
        return raising_when_called(error)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Executable:
    for name in options:
        if name not in _OPTIONS:
            raise PlanError(
                f"backend='lorapass' takes the options {', '.join(_OPTIONS)}, and not {name!r}: "
                "for a whole plan use lorapass.backend(model, plan)"
            )
    guard_global_hooks()
    program, passes = program_from_dynamo(module, inputs, {}), options.pop("passes", None)
    apply_process_settings(traced_device(program))
    compilation = compile_program(
        program, foreign_plan(program, **options), passes=passes, is_foreign=True
    )
    return compilation.function(Variant(scales_gradients=True))
