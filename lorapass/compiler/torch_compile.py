"""`torch.compile(model, backend="lorapass")`, for a model that keeps its own adapters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from lorapass.capture.dynamo import guard_global_hooks, help_other_traces
from lorapass.compiler.bf16_imitation import function_of
from lorapass.compiler.compile import announce_skips, rewrite
from lorapass.config.plan import Plan
from lorapass.errors import PlanError
from lorapass.passes.precision.scale_gradients import needs_scaling, with_scaled_gradients
from lorapass.runtime.memory.glibc import keep_freed_pages
from lorapass.runtime.quant.format import HALF_DTYPES

_OPTIONS = ("precision", "recompute")

# torch.compile imports this module when it is given our name, before it traces anything.
help_other_traces()


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """By default, a graph that is all in fp32 stays so."""
    for name in options or ():
        if name not in _OPTIONS:
            raise PlanError(
                f"backend='lorapass' takes the options {' and '.join(_OPTIONS)}, not {name!r}: "
                "for a whole plan use lorapass.backend(model, plan)"
            )
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    is_half = any(isinstance(value, Tensor) and value.dtype in HALF_DTYPES for value in examples)
    plan = Plan(**{"precision": "auto" if is_half else "fp32", **(options or {})})
    guard_global_hooks()
    program = rewrite(module, inputs, plan, {}, is_foreign=True)
    announce_skips(program)
    keep_freed_pages()
    return function_of(with_scaled_gradients(program) if needs_scaling(program) else program)
