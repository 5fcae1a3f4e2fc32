"""The `forward` of a transformed model."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lorapass.bind.bind import weight_names
from lorapass.bind.devices import move_stubs
from lorapass.capture import transformers_calls
from lorapass.capture.dynamo import MAX_TRACES, Traced, TraceError
from lorapass.compiler.compile import Rewriter
from lorapass.compiler.stage_runner import RecordedCall
from lorapass.decide.decisions import Decisions
from lorapass.distributed.agreement import agree_on_call
from lorapass.distributed.devices import as_current
from lorapass.distributed.mesh import Mesh, mesh_of
from lorapass.distributed.replicas import GradientAveraging
from lorapass.errors import ModelError, PlanError, RunError
from lorapass.execution.int8.choice import Int8Choice, has_int8
from lorapass.execution.int8.trial import set_gradients
from lorapass.execution.loss_scale import LossScale
from lorapass.execution.out_of_memory import explaining_cpu_out_of_memory
from lorapass.execution.overrides import Overrides
from lorapass.execution.scopes import EvalMode, Scope
from lorapass.microbatching.loss_division import Divisions
from lorapass.notices import notice
from lorapass.runtime.memory.glibc import keep_freed_pages
from lorapass.runtime.memory.heap import release_idle_pages
from lorapass.runtime.ops.attention.flash import avoiding_cudnn
from lorapass.runtime.ops.gradient_scale import loss_is_scaled
from lorapass.runtime.ops.linear.site import compute_dtype_for
from lorapass.runtime.random.dropout_keys import (
    Rows,
    StepNumbering,
    draw_seed,
    dropout_step,
    is_replaying,
)
from lorapass.runtime.random.generators import keeping_random_states
from lorapass.runtime.transports.group import Group
from lorapass.utils.loss_output import find_loss, loss_or_output

_ATTRIBUTE = "_lorapass"
_COPIED = ("model", "decisions", "dropout_steps", "int8", "_loss_scale", "_overrides")
_WHY_NO_GRAPH = f"Dynamo is switched off, skipped the model, or has traced it {MAX_TRACES} times"
_UNFUSED = "results are the same, but linears run one by one, with no fused loss or recompute"


class CompiledModel:
    """What a transformed model carries: its decisions, its traces and its dropout counter."""

    def __init__(self, model: nn.Module, decisions: Decisions) -> None:
        self.model = model
        self.decisions = decisions
        self.dropout_steps = 0
        self.int8 = Int8Choice(decisions)
        self._loss_scale = LossScale()
        self._overrides = Overrides(model)
        self._reset()

    def _reset(self) -> None:
        """All that a copy of the model starts without."""
        self.rewriter = Rewriter(self.decisions)
        self.divisions = Divisions(self.decisions)
        self._traced: dict[tuple[str, bool], Traced] = {}
        self._runs_eagerly, self._has_agreed = Scope(), Scope()
        self._is_in_step, self._is_running = Scope(), Scope()
        self._eval_mode, self._averaging = EvalMode(), GradientAveraging()
        self._numbering = StepNumbering()
        self._seed_of_step = self._number_of_step = 0
        weakref.finalize(self, release_idle_pages).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def install(self, traces_itself: bool, attributes: Mapping[str, Any]) -> None:
        """Unless it `traces_itself`, the model's `forward` stays, for torch.compile to trace.

        An attribute's name may be a dotted path, to one of a submodule.
        """
        methods = [("", "generate")]
        if traces_itself:
            methods += [
                (path, "forward") for path in ("", *transformers_calls.backbone_paths(self.model))
            ]
        settings = {
            name.rpartition(".")[::2]: value
            for name, value in {**attributes, _ATTRIBUTE: self}.items()
        }
        for path, name in methods:
            if callable(getattr(self.model.get_submodule(path), name, None)):
                settings[path, name] = _Method(self, path, name)
        for (path, name), value in settings.items():
            self._overrides.put(path, name, value)

    def uninstall(self) -> None:
        self._overrides.remove_all()

    def original(self, path: str, name: str) -> Callable[..., Any]:
        return self._overrides.original(path, name)

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.decisions.plan)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def loss_scale(self) -> LossScale | None:
        """None unless the arithmetic is fp16."""
        is_fp16 = compute_dtype_for(self.decisions.plan.precision, self.device) == torch.float16
        return self._loss_scale if is_fp16 else None

    def forward(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model or, as some trainers do, its backbone at `path`."""
        if self._is_running:
            return self.original(path, "forward")(*args, **kwargs)
        with (
            explaining_cpu_out_of_memory("in a call of the model"),
            self.one_call((args, kwargs)),
            self._inlining_backbones(),
        ):
            if not self._is_in_step and self.decisions.plan.dp == 1:
                # Only what is passed by name is known to be a label, and can be detached.
                batch = {} if path or any(map(_is_tracked, args)) else kwargs
                run = functools.partial(self._differentiate, args)
                self.int8.settle(self.model, self.device, batch, run)
            with self.own_int8():
                return self._call(path, args, kwargs, not path and self._needs_the_loss_alone())

    def _needs_the_loss_alone(self) -> bool:
        """Whether the output goes straight to a step, past no hook and no wrapper."""
        model = self.model
        return (
            bool(self._is_in_step)
            and not (model._forward_hooks or nn.modules.module._global_forward_hooks)
            and isinstance(vars(model).get("forward"), _Method)
            and type(model).__call__ is nn.Module.__call__
        )

    def _differentiate(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        loss = find_loss(self._call("", args, dict(kwargs)))
        if loss is not None and loss.requires_grad:
            set_gradients(self.model, loss)

    def _call(self, path: str, args: Any, kwargs: Any, loss_alone: bool = False) -> Any:
        plain = self.original(path, "forward")
        if self._runs_eagerly or transformers_calls.continues_a_cache(kwargs):
            return plain(*args, **kwargs)
        graphs_run = self.rewriter.graphs_run
        try:
            result = self._call_traced(path, args, kwargs, loss_alone)
        except TraceError as error:
            reason = str(error)
        else:
            if self.rewriter.graphs_run == graphs_run:
                notice(f"this call ran no rewritten graph ({_WHY_NO_GRAPH}): {_UNFUSED}")
            return result
        # If the call itself is wrong, this raises the model's own error.
        result = plain(*args, **kwargs)
        notice(f"Dynamo cannot trace this call ({reason}): {_UNFUSED}")
        return result

    def generate(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """In eval mode, and untraced: tracing takes far longer than it would save here."""
        self._require_whole_pipeline("generate")
        release_idle_pages()
        with (
            as_current(self.device),
            self.in_eval_mode(),
            self._agreement((args, kwargs), self.mesh.tp),
            self._runs_eagerly.entered(),
            avoiding_cudnn(),
        ):
            return self.original(path, "generate")(*args, **kwargs)

    def run_untraced(self, batch: Mapping[str, Any]) -> None:
        """A forward pass past the root's hooks, which leaves no gradient and draws nothing."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            keeping_random_states(),
            self._runs_eagerly.entered(),
        ):
            self.forward("", **{**batch, **transformers_calls.training_defaults(self.model, batch)})

    def in_eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return self._eval_mode.entered(self.model)

    @contextlib.contextmanager
    def one_call(self, inputs: Any) -> Iterator[None]:
        self._require_whole_pipeline("calling the model")
        mesh = self.mesh
        if mesh.dp is not None and torch.is_grad_enabled() and not self._is_in_step:
            self._averaging.watch([p for p in self.model.parameters() if p.requires_grad], mesh.dp)
        with as_current(self.device), self._agreement(inputs, mesh.tp), self._own_randomness():
            yield

    @contextlib.contextmanager
    def _inlining_backbones(self) -> Iterator[None]:
        """Within a call, a backbone is part of the one graph."""
        with self._overrides.hidden_in_submodules(_Method), self._is_running.entered():
            yield

    def record(self, batch: Mapping[str, Any]) -> tuple[RecordedCall, Any]:
        """Under a pipeline: the graph that a batch runs, and an output of stand-ins."""
        self.rewriter.recorded.clear()
        try:
            with self._inlining_backbones():
                output = self._call_traced("", (), dict(batch), loss_alone=True)
        except TraceError as error:
            raise PlanError(f"pp needs the model as one graph, but Dynamo says: {error}") from None
        if len(self.rewriter.recorded) != 1:
            raise PlanError(f"pp needs a traced graph, but {_WHY_NO_GRAPH}")
        return self.rewriter.recorded.pop(), output

    @contextlib.contextmanager
    def one_step(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """All calls inside are parts of one batch, and each sets its own `randomness`."""
        plan = self.decisions.plan
        with as_current(self.device):
            if plan.world_size > 1:
                agree_on_call(dict(batch), self.model.training)
            self._begin_step(is_divided=plan.divides_batches)
            with (
                self._has_agreed.entered(),
                self._is_in_step.entered(),
                self._averaging.paused(),
                loss_is_scaled(),
            ):
                yield

    def randomness(
        self, rows: Rows | None = None, stage: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        """Where dropout's masks come from, for the whole batch or for some `rows` of it."""
        plan = self.decisions.plan
        if not self.model.training or (rows is None and not plan.dropout):
            return contextlib.nullcontext()
        seed = plan.seed if plan.dropout else self._seed_of_step
        return dropout_step(seed, self._number_of_step, rows, stage)

    def _begin_step(self, is_divided: bool) -> None:
        if self._eval_mode.interrupts_training and torch.is_grad_enabled() and self._has_dropout():
            raise RunError(
                "this call would train without dropout, since generate or evaluate holds the "
                "model in eval mode on another thread: wait for that to end"
            )
        if self.model.training and self.decisions.plan.dropout:
            self._number_of_step = self._numbering.number_after(self.dropout_steps)
            self.dropout_steps = max(self.dropout_steps, self._number_of_step)
        elif self.model.training and is_divided:
            self._seed_of_step, self._number_of_step = draw_seed(), self.dropout_steps

    def _has_dropout(self) -> bool:
        own = (each.p for each in self.model.modules() if isinstance(each, nn.Dropout))
        return bool(self.decisions.plan.dropout or any(own))

    def own_int8(self, fallback_reason: str = "") -> contextlib.AbstractContextManager[None]:
        """A step has chosen for all its calls. With a `fallback_reason`, this has no trial."""
        if self._is_in_step:
            return contextlib.nullcontext()
        if fallback_reason and self.int8.is_open(self.device) and has_int8(self.device):
            self.int8.postpone(self.model, fallback_reason)
        return self.int8.applied(self.device)

    def _own_randomness(self) -> contextlib.AbstractContextManager[None]:
        if self._is_in_step or is_replaying():
            return contextlib.nullcontext()
        self._begin_step(is_divided=False)
        return self.randomness()

    def _agreement(
        self, inputs: Any, group: Group | None
    ) -> contextlib.AbstractContextManager[None]:
        if group is not None and not self._has_agreed:
            agree_on_call(inputs, self.model.training, group.process_group)
        return self._has_agreed.entered()

    def _require_whole_pipeline(self, what: str) -> None:
        if (stages := self.decisions.plan.pp) > 1:
            raise PlanError(
                f"{what} needs every layer, and with pp={stages} this rank has only its stage: "
                "use lorapass.step or lorapass.evaluate"
            )

    def _call_traced(self, path: str, args: Any, kwargs: Any, loss_alone: bool) -> Any:
        """A graph that returns the `loss_alone` needs only the tokens that the loss depends on."""
        transformers_calls.adopt_checkpointing(self.model)
        transformers_calls.prepare_router_outputs(self.model, kwargs)
        kwargs = kwargs | transformers_calls.training_defaults(
            self.model.get_submodule(path), kwargs
        )
        if (key := (path, loss_alone)) not in self._traced:
            self.prepare_tracing()
            forward, is_staged = self.original(path, "forward"), self.decisions.plan.pp > 1
            keep = loss_or_output if loss_alone else None
            self._traced[key] = Traced(forward, self.rewriter, is_staged, keep)
        return self._traced[key](*args, **kwargs)

    def prepare_tracing(self) -> None:
        if self.device.type == "cpu":
            keep_freed_pages()
        move_stubs(self.model, self.device)
        self.rewriter.names = weight_names(self.model, self.decisions)


def _is_tracked(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.requires_grad


class _Method:
    """Stands in for a bound method, and shows its signature. A closure could not be copied."""

    def __init__(self, compiled: CompiledModel, path: str, name: str) -> None:
        self._compiled, self._path = compiled, path
        self.__name__ = name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._compiled.original(self._path, self.__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    # An outer torch.compile must leave the model to lorapass's passes.
    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._compiled, self.__name__)(self._path, *args, **kwargs)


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
