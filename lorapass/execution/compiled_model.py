"""The state of a transformed model, and its `forward` and `generate`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import nn

from lorapass.capture import transformers_calls
from lorapass.capture.dynamo import TraceError
from lorapass.compiler.stage_runner import RecordedCall
from lorapass.decide.decisions import Decisions
from lorapass.distributed.agreement import agree_on_call
from lorapass.distributed.devices import as_current
from lorapass.distributed.mesh import Mesh, mesh_of
from lorapass.distributed.replicas import GradientAveraging
from lorapass.errors import ModelError, PlanError, RunError
from lorapass.execution.adapter_switch import base_alone, values_before_training
from lorapass.execution.context import Activity, CallContext
from lorapass.execution.dropout import DropoutState
from lorapass.execution.fp16_weights import adapts_in_fp16, refuse_gradients, widened, widening
from lorapass.execution.image_calls import with_pixels
from lorapass.execution.int8 import Int8Backward
from lorapass.execution.loss_scale import LossScale
from lorapass.execution.out_of_memory import explaining_cpu_out_of_memory
from lorapass.execution.overrides import MethodOverride, Overrides, runs_its_own_forward
from lorapass.execution.scoring import SCORING, Scoring
from lorapass.execution.traced_calls import TracedCalls
from lorapass.microbatching.loss_division import Divisions
from lorapass.notices import notice, own_notices
from lorapass.runtime.kernels.kept_weights import kept_weights
from lorapass.runtime.memory.heap import release_idle_pages
from lorapass.runtime.ops.attention.flash import avoiding_cudnn
from lorapass.runtime.ops.gradient_scale import is_loss_scaled, loss_is_scaled
from lorapass.runtime.ops.linear.site import compute_dtype_for
from lorapass.runtime.random.dropout_keys import is_replaying
from lorapass.runtime.random.generators import keeping_random_states
from lorapass.runtime.torch_internals import has_global_forward_hooks
from lorapass.runtime.transports.group import Group

_ATTRIBUTE = "_lorapass"
_COPIED = (
    "model", "decisions", "dropout", "int8", "labelling", "untrained", "trainers_head",
    "_loss_scale", "_overrides",
)  # fmt: skip
# The keyword with which TRL's trainers ask for log-probabilities.
_FUSED_HEAD = "fused_lm_head"


class CompiledModel:
    """What a transformed model carries. It sets up each call, and its parts do the work.

    Attributes:
        labelling: How its loss reads the labels, once that is known.
        untrained: The base's values of the parameters that are trained whole, by path.
        set_aside: While the adapter is disabled, its parameters by path.
        trainers_head: Answers a call with `fused_lm_head=True`, given this and the arguments.
        policy: A reference's weak link to its policy, whose latest head it uses if it has none.
    """

    def __init__(self, model: nn.Module, decisions: Decisions) -> None:
        self.model = model
        self.decisions = decisions
        self.dropout = DropoutState(model, decisions.plan)
        self.int8 = Int8Backward(model, decisions)
        self.labelling = decisions.labelling
        self.untrained = values_before_training(model, decisions)
        self.trainers_head: Callable[..., Any] | None = None
        self._loss_scale = LossScale()
        self._overrides = Overrides(model)
        self._reset()

    def _reset(self) -> None:
        """Make all that a copy of the model starts without."""
        forward_of = functools.partial(self._overrides.original, name="forward")
        self.traces = TracedCalls(self.model, self.decisions, forward_of)
        self.divisions = Divisions(self.decisions)
        self.set_aside: dict[str, nn.Parameter] = {}
        self.policy: Callable[[], CompiledModel | None] = lambda: None
        self._references = weakref.WeakSet[CompiledModel]()
        self._context = CallContext()
        self._averaging = GradientAveraging()
        self._notices_told: set[str] = set()
        self._steps: Any = None
        weakref.finalize(self, release_idle_pages).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def install(self, traces_itself: bool, attributes: Mapping[str, Any]) -> None:
        """Put our methods, and the `attributes`, on the model. A name may be a dotted path.

        Unless it `traces_itself`, the model's `forward` stays, for torch.compile to trace.
        """
        methods = [("", "generate")]
        if traces_itself:
            backbones = transformers_calls.backbone_paths(self.model)
            methods += [(path, "forward") for path in ("", *backbones)]
        own = {_ATTRIBUTE: self, "disable_adapter": self.disable_adapter}
        settings = {name.rpartition(".")[::2]: v for name, v in {**attributes, **own}.items()}
        for path, name in methods:
            if callable(getattr(self.model.get_submodule(path), name, None)):
                settings[path, name] = MethodOverride(self, path, name)
        for (path, name), value in settings.items():
            self._overrides.put(path, name, value)

    def follow(self, policy: "CompiledModel", attributes: Mapping[str, Any]) -> None:
        """Make this copy of the `policy` its reference, whose model has these `attributes` too."""
        self.trainers_head, self.policy = None, weakref.ref(policy)
        policy._references.add(self)
        for name in attributes.keys() - vars(self.model).keys():
            self._overrides.put("", name, attributes[name])

    def uninstall(self) -> None:
        self._overrides.remove_all()

    def original(self, path: str, name: str) -> Callable[..., Any]:
        """The method that the module at `path` had before `install`."""
        return self._overrides.original(path, name)

    @property
    def traces_itself(self) -> bool:
        """Whether its `forward` is ours, and not left to a user's torch.compile."""
        return ("", "forward") in self._overrides.replaced

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.decisions.plan)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def loss_scale(self) -> LossScale | None:
        """The factor on the loss in backward, or None unless the compute dtype is fp16."""
        is_fp16 = compute_dtype_for(self.decisions.plan.precision, self.device) == torch.float16
        return self._loss_scale if is_fp16 else None

    def has_unscaled_fp16(self) -> bool:
        """Whether gradients outside a graph would be in fp16, with no scale on the loss."""
        if not torch.is_grad_enabled() or not adapts_in_fp16(self.model, self.decisions):
            return False
        is_scaled = self.loss_scale is not None if self.is_in_step else is_loss_scaled()
        return not is_scaled and any(each.requires_grad for each in self.model.parameters())

    def forward(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model or, as some trainers do, its backbone at `path`."""
        if self._context.is_within(Activity.CALL):
            return self.original(path, "forward")(*args, **kwargs)
        if kwargs.pop(_FUSED_HEAD, False):
            if (head := self.trainers_head or (self.policy() or self).trainers_head) is None:
                raise ModelError(f"{_FUSED_HEAD}=True needs a head, which TRL's trainers give")
            return head(self, *args, **kwargs)
        scoring = kwargs.pop(SCORING, None)
        with (
            explaining_cpu_out_of_memory("in a call of the model"),
            self.one_call((args, kwargs)),
            self._inlining_backbones(),
        ):
            if self.is_in_step:
                loss_alone = not path and scoring is None and self._output_is_unseen()
                return self._call(path, args, kwargs, loss_alone, scoring)
            trial = functools.partial(self._trial_call, path, scoring)
            with self.int8.for_call(self.device, trial, args, kwargs, is_backbone=bool(path)):
                return self._call(path, args, kwargs, scoring=scoring)

    def score(self, model: nn.Module, scoring: Scoring, inputs: Mapping[str, Any]) -> Any:
        """What `scoring` asks for, from a call of `model`: this one, or a wrapper around it."""
        if self.model._forward_hooks or has_global_forward_hooks():
            notice(
                "a forward hook on the model waits for its output, so the logits are formed whole, "
                "in memory for all tokens and classes"
            )
            return scoring.around(model)(**inputs)
        call = model if self.traces_itself else functools.partial(self.forward, "")
        return call(**inputs, **{SCORING: scoring})

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """A scope in which the model is its quantized base alone, on all threads."""
        if self.set_aside:
            yield
            return
        try:
            with base_alone(self.model, self.decisions, self.untrained) as self.set_aside:
                self._rename_trained()
                yield
        finally:
            self.set_aside = {}
            self._rename_trained()

    def generate(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Generate in eval mode, through the compiled decode step."""
        # These import transformers, which training a plain module does not need.
        from lorapass.generation.generate import generate
        from lorapass.generation.steps import Steps

        self._require_whole_pipeline("generate")
        self.release_spare_memory()
        with (
            own_notices(self._notices_told),
            as_current(self.device),
            self.in_eval_mode(),
            self._agreement((args, kwargs), self.mesh.tp),
            self._context.within(Activity.UNTRACED),
            avoiding_cudnn(),
        ):
            self._steps = self._steps or Steps(self.model, self.decisions)
            method = self.original(path, "generate")
            return generate(self._steps, method, runs_its_own_forward, args, kwargs)

    def release_spare_memory(self) -> None:
        """Free what only makes steps faster, before other work that needs much memory."""
        release_idle_pages()
        kept_weights(self.device).limit_to(0)

    def run_untraced(self, batch: Mapping[str, Any]) -> None:
        """Run a forward pass past the root's hooks, which leaves no gradient and draws nothing."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            keeping_random_states(),
            self._context.within(Activity.UNTRACED),
        ):
            self.forward("", **{**batch, **transformers_calls.training_defaults(self.model, batch)})

    def record(self, batch: Mapping[str, Any], scoring: Scoring | None) -> tuple[RecordedCall, Any]:
        """The graph that a batch runs under a pipeline, and an output of stand-ins."""
        with self._inlining_backbones():
            return self.traces.record(batch, scoring)

    def in_eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return self._context.in_eval_mode(self.model)

    @property
    def is_in_step(self) -> bool:
        return self._context.is_within(Activity.STEP)

    @contextlib.contextmanager
    def one_call(self, inputs: Any) -> Iterator[None]:
        """The scope of a call on `inputs`. Outside a step, it is a batch of its own."""
        self._require_whole_pipeline("calling the model")
        mesh = self.mesh
        if mesh.dp is not None and torch.is_grad_enabled() and not self.is_in_step:
            self._averaging.watch([p for p in self.model.parameters() if p.requires_grad], mesh.dp)
        with (
            own_notices(self._notices_told),
            as_current(self.device),
            self._agreement(inputs, mesh.tp),
            self._own_masks(),
        ):
            yield

    @contextlib.contextmanager
    def one_step(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """The scope of a step. Its calls are parts of one batch, and each sets its own masks."""
        plan = self.decisions.plan
        with own_notices(self._notices_told), as_current(self.device):
            if plan.world_size > 1:
                agree_on_call(dict(batch), self.model.training)
            self._begin_batch(is_divided=plan.divides_batches)
            with (
                self._context.within(Activity.AGREED, Activity.STEP),
                self._averaging.paused(),
                loss_is_scaled(),
                self.traces.rewriter.budget.step(self.device),
            ):
                yield

    def _call(
        self,
        path: str,
        args: Any,
        kwargs: Any,
        loss_alone: bool = False,
        scoring: Scoring | None = None,
    ) -> Any:
        kwargs = with_pixels(self.model, self.decisions.plan, kwargs)
        has_cache = transformers_calls.continues_a_cache(kwargs)
        may_underflow = self.has_unscaled_fp16()
        if may_underflow and has_cache and not self.model.training:
            # Most such calls only decode, and should not double the weights' memory.
            output = self.traces.untraced(path, scoring)(*args, **kwargs)
            remedy = "call it in training mode, or cast it to bf16 or fp32"
            refuse_gradients(output, "this call continues a cache in eval mode", remedy)
            return output
        if may_underflow:
            reason = "it continues a cache"
            try:
                if not has_cache:
                    return self.traces.call_as_one_graph(path, args, kwargs, loss_alone, scoring)
            except TraceError as error:
                reason = str(error)
            with widening((each.model for each in (self, *self._references)), reason):
                return self._call(path, args, kwargs, loss_alone, scoring)
        args, kwargs = widened((args, kwargs), self.model, self.decisions)
        if has_cache or self._context.is_within(Activity.UNTRACED):
            return self.traces.untraced(path, scoring)(*args, **kwargs)
        return self.traces.call(path, args, kwargs, loss_alone, scoring)

    def _trial_call(self, path: str, scoring: Scoring | None, args: Any, kwargs: Any) -> Any:
        """A call whose output has a loss wherever the arguments have labels."""
        output = self._call(path, args, kwargs, scoring=scoring)
        return output if scoring is None else -scoring.by_label(output[0], kwargs)[..., 0].mean()

    def _rename_trained(self) -> None:
        """Traces know a weight by its id, which changes for those that are trained whole."""
        if self.decisions.trained:
            self.traces.prepare(self.device)

    def _output_is_unseen(self) -> bool:
        """Whether the output goes straight to the caller, past no hook and no wrapper."""
        model = self.model
        return (
            not (model._forward_hooks or has_global_forward_hooks())
            and isinstance(vars(model).get("forward"), MethodOverride)
            and type(model).__call__ is nn.Module.__call__
        )

    @contextlib.contextmanager
    def _inlining_backbones(self) -> Iterator[None]:
        """The scope in which a backbone is part of the one graph."""
        with self._overrides.hidden_in_submodules(), self._context.within(Activity.CALL):
            yield

    def _begin_batch(self, is_divided: bool) -> None:
        is_interrupted = self._context.is_training_interrupted and torch.is_grad_enabled()
        if is_interrupted and self.dropout.is_used:
            raise RunError(
                "this call would train without dropout, since generate or evaluate holds the "
                "model in eval mode on another thread: wait for that to end"
            )
        self.dropout.begin_step(is_divided)

    def _own_masks(self) -> contextlib.AbstractContextManager[None]:
        if self.is_in_step or is_replaying():
            return contextlib.nullcontext()
        self._begin_batch(is_divided=False)
        return self.dropout.masks()

    def _agreement(
        self, inputs: Any, group: Group | None
    ) -> contextlib.AbstractContextManager[None]:
        if group is not None and not self._context.is_within(Activity.AGREED):
            agree_on_call(inputs, self.model.training, group.process_group)
        return self._context.within(Activity.AGREED)

    def _require_whole_pipeline(self, what: str) -> None:
        if (stages := self.decisions.plan.pp) > 1:
            raise PlanError(
                f"{what} needs every layer, and with pp={stages} this rank has only its stage: "
                "use lorapass.step or lorapass.evaluate"
            )


def is_transformed(model: nn.Module) -> bool:
    return _ATTRIBUTE in model.__dict__


def is_ddp(model: nn.Module) -> TypeGuard[nn.parallel.DistributedDataParallel]:
    return isinstance(model, nn.parallel.DistributedDataParallel)


def compiled_of(model: nn.Module) -> CompiledModel:
    """The state of a transformed model, also behind a wrapper such as torch.compile's or DDP."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"expected a transformed model, not a {type(model).__name__}")
    compiled = getattr(model.module if is_ddp(model) else model, _ATTRIBUTE, None)
    if compiled is None:
        raise ModelError(
            f"this {type(model).__name__} has no adapter: call lorapass.transform or load first"
        )
    return compiled
