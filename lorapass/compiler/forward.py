"""The `forward` of a transformed model."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lorapass.capture.dynamo import MAX_TRACES, Traced, TraceError
from lorapass.compiler import huggingface
from lorapass.compiler.bind import stored_weights
from lorapass.compiler.decide import Decisions
from lorapass.compiler.rewriter import Rewriter
from lorapass.errors import ModelError
from lorapass.notices import notice
from lorapass.runtime.allocator import keep_freed_pages
from lorapass.runtime.dropout import dropout_step

_ATTRIBUTE = "_lorapass"
_UNFUSED = "results are the same, but linears run one by one, with no fused loss or recompute"


class CompiledModel:
    """What a transformed model carries: its decisions, its traces and its dropout counter."""

    def __init__(self, model: nn.Module, decisions: Decisions) -> None:
        self.model = model
        self.decisions = decisions
        self.dropout_steps = 0
        # Whatever the instance already had in place of its class's methods.
        self._replaced = {name: model.__dict__.get(name) for name in ("forward", "generate")}
        self._runs_eagerly = False
        self._reset()

    def _reset(self) -> None:
        self.rewriter = Rewriter(self.decisions.plan)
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._runs_eagerly or huggingface.continues_a_cache(kwargs):
            return self._forward_eagerly(args, kwargs)
        huggingface.adopt_checkpointing(self.model)
        kwargs |= huggingface.training_defaults(self.model, kwargs)
        try:
            return self._forward_traced(args, kwargs)
        except TraceError as error:
            reason = str(error)
        # If the call itself is wrong, this raises the model's own error.
        result = self._forward_eagerly(args, kwargs)
        notice(f"Dynamo cannot trace this call ({reason}): {_UNFUSED}")
        return result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Tracing takes far longer than it would save here."""
        previous, self._runs_eagerly = self._runs_eagerly, True
        try:
            return self.original("generate")(*args, **kwargs)
        finally:
            self._runs_eagerly = previous

    def _forward_eagerly(self, args: Any, kwargs: Any) -> Any:
        with self._dropout():
            return self.original("forward")(*args, **kwargs)

    def _forward_traced(self, args: Any, kwargs: Any) -> Any:
        if self._traced is None:
            keep_freed_pages()
            weights = stored_weights(self.model, self.decisions)
            self.rewriter.names = {id(weight): name for name, weight in weights}
            self._traced = Traced(self.original("forward"), self.rewriter)
        graphs_run = self.rewriter.graphs_run
        with self._dropout():
            result = self._traced(*args, **kwargs)
        if self.rewriter.graphs_run == graphs_run:
            notice(
                "this call ran no rewritten graph (Dynamo is switched off, skipped the model, or "
                f"has traced it {MAX_TRACES} times): {_UNFUSED}"
            )
        return result

    @contextlib.contextmanager
    def _dropout(self) -> Iterator[None]:
        plan = self.decisions.plan
        if not (plan.dropout and self.model.training):
            yield
            return
        self.dropout_steps += 1
        with dropout_step(plan.seed, self.dropout_steps):
            yield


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
