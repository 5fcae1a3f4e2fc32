"""The `forward` of a transformed model."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lorapass.capture.dynamo import MAX_TRACES, Traced, TraceError
from lorapass.compiler import huggingface
from lorapass.compiler.bind import weight_names
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.rewriter import Rewriter
from lorapass.compiler.staged import Call
from lorapass.distributed.agreement import agree_on_call
from lorapass.distributed.mesh import Mesh, mesh_of
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.runtime.allocator import keep_freed_pages
from lorapass.runtime.dropout import Rows, dropout_step
from lorapass.runtime.transports.group import Group

_ATTRIBUTE = "_lorapass"
_WHY_NO_GRAPH = f"Dynamo is switched off, skipped the model, or has traced it {MAX_TRACES} times"
_UNFUSED = "results are the same, but linears run one by one, with no fused loss or recompute"


class CompiledModel:
    """What a transformed model carries: its decisions, its traces and its dropout counter."""

    def __init__(self, model: nn.Module, decisions: Decisions) -> None:
        self.model = model
        self.decisions = decisions
        self.dropout_steps = 0
        # Whatever the instance already had in place of its class's methods.
        self._replaced = {name: model.__dict__.get(name) for name in ("forward", "generate")}
        self._runs_eagerly = self._has_agreed = self._is_in_step = False
        self._seed_of_step = 0
        self._reset()

    def _reset(self) -> None:
        self.rewriter = Rewriter(self.decisions)
        self._traced: Traced | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("rewriter", "_traced")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    def install(self) -> None:
        self.model.__dict__[_ATTRIBUTE] = self
        for name in self._replaced:
            if callable(getattr(self.model, name, None)):
                self.model.__dict__[name] = _Method(self, name)

    def uninstall(self) -> None:
        del self.model.__dict__[_ATTRIBUTE]
        for name, previous in self._replaced.items():
            self.model.__dict__.pop(name, None)
            if previous is not None:
                self.model.__dict__[name] = previous

    def original(self, name: str) -> Callable[..., Any]:
        return self._replaced[name] or getattr(type(self.model), name).__get__(self.model)

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.decisions.plan)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._require_whole_pipeline("calling the model")
        with self._agreement((args, kwargs), self.mesh.tp), self._own_randomness():
            if self._runs_eagerly or huggingface.continues_a_cache(kwargs):
                return self.original("forward")(*args, **kwargs)
            graphs_run = self.rewriter.graphs_run
            try:
                result = self._call_traced(args, kwargs)
            except TraceError as error:
                reason = str(error)
            else:
                if self.rewriter.graphs_run == graphs_run:
                    notice(f"this call ran no rewritten graph ({_WHY_NO_GRAPH}): {_UNFUSED}")
                return result
            # If the call itself is wrong, this raises the model's own error.
            result = self.original("forward")(*args, **kwargs)
        notice(f"Dynamo cannot trace this call ({reason}): {_UNFUSED}")
        return result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Tracing takes far longer than it would save here."""
        self._require_whole_pipeline("generate")
        with self._agreement((args, kwargs), self.mesh.tp), self._setting("_runs_eagerly"):
            return self.original("generate")(*args, **kwargs)

    def record(self, batch: Mapping[str, Any]) -> tuple[Call, Any]:
        """Under a pipeline: the graph that a batch runs, and an output of stand-ins."""
        self.rewriter.recorded.clear()
        try:
            output = self._call_traced((), dict(batch), whole=True)
        except TraceError as error:
            raise PlanError(f"pp needs the model as one graph, but Dynamo says: {error}") from None
        if len(self.rewriter.recorded) != 1:
            raise PlanError(f"pp needs a traced graph, but {_WHY_NO_GRAPH}")
        return self.rewriter.recorded.pop(), output

    @contextlib.contextmanager
    def one_step(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """All calls inside are parts of one batch, and each sets its own `randomness`."""
        plan = self.decisions.plan
        if plan.world_size > 1:
            agree_on_call(dict(batch), self.model.training)
        self._begin_step(is_divided=plan.dp * plan.pp * plan.microbatches > 1)
        with self._setting("_has_agreed"), self._setting("_is_in_step"):
            yield

    def randomness(
        self, rows: Rows | None = None, stage: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        """Where dropout's masks come from, for the whole batch or for some `rows` of it."""
        plan = self.decisions.plan
        if not self.model.training or (rows is None and not plan.dropout):
            return contextlib.nullcontext()
        seed = plan.seed if plan.dropout else self._seed_of_step
        return dropout_step(seed, self.dropout_steps, rows, stage)

    def _begin_step(self, is_divided: bool) -> None:
        if self.model.training and self.decisions.plan.dropout:
            self.dropout_steps += 1
        elif self.model.training and is_divided:
            self._seed_of_step = int(torch.randint(2**62, (), device="cpu"))

    def _own_randomness(self) -> contextlib.AbstractContextManager[None]:
        if self._is_in_step:
            return contextlib.nullcontext()
        self._begin_step(is_divided=False)
        return self.randomness()

    def _agreement(
        self, inputs: Any, group: Group | None
    ) -> contextlib.AbstractContextManager[None]:
        if group is not None and not self._has_agreed:
            agree_on_call(inputs, self.model.training, group.process_group)
        return self._setting("_has_agreed")

    @contextlib.contextmanager
    def _setting(self, flag: str) -> Iterator[None]:
        previous = getattr(self, flag)
        setattr(self, flag, True)
        try:
            yield
        finally:
            setattr(self, flag, previous)

    def _require_whole_pipeline(self, what: str) -> None:
        if (stages := self.decisions.plan.pp) > 1:
            raise PlanError(
                f"{what} needs every layer, and with pp={stages} this rank has only its stage: "
                "use lorapass.step or lorapass.evaluate"
            )

    def _call_traced(self, args: Any, kwargs: dict[str, Any], whole: bool = False) -> Any:
        huggingface.adopt_checkpointing(self.model)
        kwargs = kwargs | huggingface.training_defaults(self.model, kwargs)
        if self._traced is None:
            keep_freed_pages()
            self.rewriter.names = weight_names(self.model, self.decisions)
            self._traced = Traced(self.original("forward"), self.rewriter, whole)
        return self._traced(*args, **kwargs)


class _Method:
    """Stands in for a bound method, and shows its signature. A closure could not be copied."""

    def __init__(self, compiled: CompiledModel, name: str) -> None:
        self._compiled = compiled
        self.__name__ = name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._compiled.original(self.__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    # An outer torch.compile must leave the model to lorapass's passes.
    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._compiled, self.__name__)(*args, **kwargs)


def is_transformed(model: nn.Module) -> bool:
    return _ATTRIBUTE in model.__dict__


def compiled_of(model: nn.Module) -> CompiledModel:
    """The state of a transformed model, also behind a wrapper such as torch.compile's."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"expected a transformed model, not a {type(model).__name__}")
    compiled = getattr(model, _ATTRIBUTE, None)
    if compiled is None:
        raise ModelError(
            f"this {type(model).__name__} has no adapter: call lorapass.transform or load first"
        )
    return compiled
