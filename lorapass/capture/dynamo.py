"""Tracing with Dynamo. Every private Dynamo API that lorapass uses is in this file."""

import contextlib
import inspect
import logging
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.pgo
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from lorapass.errors import LorapassError
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import annotate
from lorapass.runtime.core.lazy_tensor import LazyTensor
from lorapass.runtime.eager.lazy_experts import LazyStack
from lorapass.runtime.eager.lazy_weight import LazyWeight
from lorapass.runtime.ops.loss.lazy_logits import LazyLogits

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# Sizes are symbolic, but Dynamo traces again for a size of 1, and for each mode and argument set.
MAX_TRACES = 32
_SETTINGS_FOR_EVERY_TRACE = (
    "skip_fwd_side_effects_in_bwd_under_checkpoint",
    "ignore_logging_functions",
    "skip_nnmodule_hook_guards",
)


def set_up_dynamo() -> None:
    """Make the settings that must hold for the whole process. A second call changes nothing."""
    lazy_tensors = (LazyTensor, LazyLogits, LazyWeight, LazyStack)
    torch._dynamo.config.nontraceable_tensor_subclasses.update(lazy_tensors)
    if torch.__version__ < "2.13":
        # Its metrics cannot hold `ignore_logging_functions`, and print a traceback at each trace.
        torch._dynamo.utils._get_dynamo_config_for_logging = lambda: None
    # transformers' models ask for torch's version through a cache. Tracing past it is harmless.
    warnings.filterwarnings(
        "ignore", r"Dynamo detected a call to a `functools.lru_cache`.* '(moe|modeling_\w+)\.py"
    )


@contextlib.contextmanager
def watching_traces(on_start: Callable[[], None], on_end: Callable[[], None]) -> Iterator[None]:
    """Call `on_start` and `on_end` around each trace and its passes, on the thread that traces.

    A model that breaks its graph has several traces in one call.
    """
    handler = torch._dynamo.callback_handler
    start = handler.register_start_callback(lambda _: on_start())
    end = handler.register_end_callback(lambda _: on_end())
    try:
        yield
    finally:
        # torch.compiler.reset() removes them too.
        with contextlib.suppress(ValueError):
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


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
                torch._dynamo.config.patch(_settings()),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                return self._compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, LorapassError):
                raise cause from None
            raise TraceError(first_line(cause)) from error


@contextlib.contextmanager
def own_size_history() -> Iterator[None]:
    """Dynamo remembers for each function which sizes have changed, and makes those dynamic.

    A trace on one rank alone must leave that as it is, or the ranks would later trace at different
    steps, and only some would join the collectives of a new graph's first call.
    """
    history = torch._dynamo.pgo.get_code_state()
    earlier = dict(history)
    history.clear()
    try:
        yield
    finally:
        history.clear()
        history.update(earlier)


def help_other_traces() -> None:
    """For a user's own torch.compile, which would break the graph and miss hooks that come late."""
    set_up_dynamo()
    for name, value in _settings().items():
        if name in _SETTINGS_FOR_EVERY_TRACE:
            setattr(torch._dynamo.config, name, value)


def guard_global_hooks() -> None:
    """From within a backend: Dynamo would not notice a hook that is added for all modules later."""
    tables = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for kind in ("forward_pre", "forward", "backward_pre", "backward"):
        table = AttrSource(tables, f"_global_{kind}_hooks")
        install_guard(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _settings() -> dict[str, Any]:
    config = torch._dynamo.config
    wanted: dict[str, Any] = {
        "recompile_limit": MAX_TRACES,
        "accumulated_recompile_limit": 2**20,
        "specialize_float": True,
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "skip_nnmodule_hook_guards": False,
    }
    # transformers adds this method to every logger, and a call of it would break the graph.
    if hasattr(config, "ignore_logging_functions") and hasattr(logging.Logger, "warning_once"):
        ignored = {*config.ignore_logging_functions, logging.Logger.warning_once}
        wanted["ignore_logging_functions"] = ignored
    return {name: value for name, value in wanted.items() if hasattr(config, name)}


def _with_dynamic_sizes(value: Any) -> Any:
    """Trace for any number of rows and tokens at once, rather than after the first change."""
    if type(value) is not Tensor or value.requires_grad:
        return value
    alias = value.detach()
    features = 1 if value.is_floating_point() else 0
    for dim in range(min(2, value.ndim - features)):
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias


def as_program(module: fx.GraphModule, inputs: Sequence[Any], names: Mapping[int, str]) -> Program:
    """The IR of a graph from Dynamo. `names` has the site of each weight, by the tensor's id."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    annotate({node: node.meta.get("example_value") for graph in graphs for node in graph.nodes})
    placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return Program(module, {n: names[id(value)] for n, value in placeholders if id(value) in names})


def break_reason(module: fx.GraphModule) -> str | None:
    """Why Dynamo ended this graph before the function returned."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    where = f" in {reason.user_stack[-1].name}()" if reason.user_stack else ""
    return f"{first_line(reason.reason)}{where}"


def placeholder_results(module: fx.GraphModule) -> Callable[..., Any]:
    """A stand-in for a graph that computes nothing: it returns zeros of the traced shapes."""

    def concrete(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt) else size

    def stand_in(example: Any) -> Any:
        if not isinstance(example, Tensor):
            return concrete(example)
        zeros = torch.zeros([concrete(size) for size in example.shape], dtype=example.dtype)
        return zeros.requires_grad_(example.requires_grad).clone()

    (output,) = module.graph.find_nodes(op="output")
    examples = [node.meta.get("example_value") for node in output.args[0]]
    return lambda *inputs: tuple(map(stand_in, examples))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def first_line(error: object) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
