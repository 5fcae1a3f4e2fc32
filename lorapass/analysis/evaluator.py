"""A weightless model under any number of plans, each part of the work done once."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lorapass.analysis.dry_compile import DryCompilation
from lorapass.analysis.peft_model import describe_peft_model, peft_plan
from lorapass.bind.bind import bind_weightless
from lorapass.bind.bitsandbytes import packed_weights
from lorapass.capture.dry_run import dry_run
from lorapass.capture.example_inputs import Example
from lorapass.capture.repeated_layers import LayerPattern, find_layer_pattern
from lorapass.compiler.compile import checked_passes
from lorapass.compiler.local_target import local_target
from lorapass.config.plan import Plan, checked_plan
from lorapass.costs.estimate import Estimate, estimate
from lorapass.costs.hardware import Hardware
from lorapass.costs.weight_bytes import HeldBytes, WeightBytes
from lorapass.decide.decide import decide
from lorapass.decide.decisions import Decisions, Pipeline
from lorapass.decide.pipeline_parallel import decide_stages
from lorapass.decide.train_modules import separate_trained
from lorapass.distributed.devices import describe_device
from lorapass.errors import PlanError
from lorapass.execution.compiled_model import compiled_of, is_transformed
from lorapass.execution.plain_model import analysis_copy, check_model, plain_copy
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.target import Target
from lorapass.passes.manager import PassSelector
from lorapass.passes.recompute import Recompute
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.runtime.quant.format import WeightFormat

DEFAULT_BATCH_SHAPE = (4, 512)
MAX_BATCH_SIZE = 10**9
# A timeline has two entries for each micro-batch on each stage, and a report one for each rank.
MAX_PASSES = MAX_RANKS = 2**17


class _Opened(NamedTuple):
    """A model to evaluate. Its config may have changed the `plan`, and have weights `packed`.

    It `lacks_tower` if its checkpoint has one that a run with images would load.
    """

    name: str
    weightless: nn.Module
    plan: Plan
    packed: Mapping[str, WeightFormat]
    lacks_tower: bool = False


class _Bound(NamedTuple):
    """A weightless model that is bound for one `tp`, with its decisions and its weights' sizes."""

    weightless: nn.Module
    decisions: Decisions
    weight_bytes: WeightBytes


class PlanEvaluator:
    """Decides, compiles and estimates one model under plans that differ from its first.

    They may differ in layout, micro-batches and recompute. The model is decided once for each
    `tp`, and traced once for each `tp` and `sp`. With more than `few_layers` layers, those that
    repeat are left out of the traces. `unpadded` is the share of a batch that is no padding.
    `images` is as for `load`, and applies to a name.
    """

    _is_foreign = False

    def __init__(
        self,
        model_or_name: nn.Module | str | os.PathLike[str],
        plan: Plan | None,
        example: Example | None = None,
        hardware: Hardware | None = None,
        few_layers: int | None = 0,
        passes: PassSelector | None = None,
        unpadded: float = 1,
        images: bool | None = None,
    ) -> None:
        if hardware is not None and not isinstance(hardware, Hardware):
            raise PlanError(f"expected a lorapass.Hardware, not a {type(hardware).__name__}")
        if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
            decided = compiled_of(model_or_name).decisions
            plan, example = plan or decided.plan, decided.example if example is None else example
            passes = decided.passes if passes is None else passes
        self.hardware, self._few_layers = hardware or Hardware(), few_layers
        self._unpadded, self._images = unpadded, images
        # As the user gave it, and then as the first decisions have named or guessed it.
        self._example: Any = example
        plan, self._device = checked_plan(plan), _device_of(model_or_name)
        self._passes, self._pass_names = passes, checked_passes(passes, plan, self._is_foreign)
        self._bound: dict[int, _Bound] = {}
        self._dry_compilations: dict[tuple[int, bool], DryCompilation] = {}
        self._pipelines: dict[tuple[Any, ...], Pipeline] = {(): Pipeline()}
        self._held: dict[tuple[Any, ...], list[list[HeldBytes]]] = {}
        opened = self._open(model_or_name, plan)
        self.name, self.weightless, self.plan, self._packed, self._lacks_tower = opened

    @property
    def comes_packed(self) -> bool:
        """Whether the base has weights that are quantized already, whatever the plan says."""
        return bool(self._packed)

    def with_settings(self, **settings: Any) -> "PlanEvaluator":
        """The same model under a plan that differs in more, such as its rank. It is traced anew."""
        other = copy.copy(self)
        other.plan = dataclasses.replace(self.plan, **settings)
        other._bound, other._dry_compilations, other._held = {}, {}, {}
        other._pipelines = {(): Pipeline()}
        return other

    def target_for(self, precision: str) -> Target:
        """The named GPU, or else this machine with the device that has the model."""
        return self.hardware.gpu_target(precision) or local_target(precision, self._device)

    def describe_target(self, target: Target) -> str:
        """One line on the kernel, the compute dtype and the device."""
        dtype = str(target.compute_dtype).removeprefix("torch.")
        device = self.hardware.gpu or describe_device(self._device)
        return f"kernel {target.kernel}, {dtype} matmuls, {device}"

    def estimate(self, plan: Plan, batch_shape: tuple[int, int], memory: int | None) -> Estimate:
        """The cost of a step. `memory` is what `recompute="auto"` may use on each rank."""
        passes = 2 * plan.pp * min(plan.microbatches, batch_shape[0])
        if plan.world_size > MAX_RANKS or passes > MAX_PASSES:
            raise PlanError(
                f"an estimate covers at most {MAX_RANKS:,} ranks and {MAX_PASSES // 2:,} "
                f"micro-batches over all stages, not {plan.world_size:,} and {passes // 2:,}"
            )
        decisions, device = self.decisions(plan), self.hardware.device(plan)
        if (key := (plan.tp, *_cutting(plan))) not in self._held:
            self._held[key] = self._bind(plan).weight_bytes.of_ranks(decisions.pipeline, plan.pp)
        graph, memory = self.dry_compilation(plan), memory or device.memory
        if Recompute.name not in self._pass_names:
            plan = dataclasses.replace(decisions.plan, recompute="none")
            decisions = dataclasses.replace(decisions, plan=plan)
        shape = graph.costed_shape(batch_shape)
        return estimate(graph, decisions, self._held[key], shape, device, memory)

    def omissions(self, plan: Plan) -> list[str]:
        """Sentences on what a run may take that the estimates leave out."""
        traced = self.dry_compilation(plan)
        found = [
            f"The model's trace is incomplete: {gap}. Try one step before a long run."
            for gap in traced.gaps
        ]
        if self._images is not False and (towers := traced.unreached_towers):
            found.append(
                f"The estimates count the weights and adapters of {' and '.join(towers)}, but "
                "not their activations or time: rows with images take more."
            )
        if self._lacks_tower:
            found.append(
                "The estimates are for text. Rows with images also load a vision tower, whose "
                "weights --images counts (images=True in Python)."
            )
        return found

    def decisions(self, plan: Plan) -> Decisions:
        """What `transform` would decide for the first rank."""
        if self._images and plan.pp > 1:
            raise PlanError(f"pp={plan.pp} cannot divide a model that reads images: use tp or dp")
        decided = self._bind(plan).decisions
        if (key := _cutting(plan)) not in self._pipelines:
            self._pipelines[key], _ = decide_stages(
                *self._dry_run, decided.sites, decided.trained, plan
            )
        fixed = {name: getattr(decided.plan, name) for name in QUANTIZATION}
        plan = dataclasses.replace(plan, **fixed)
        pipeline = self._pipelines[key]
        return dataclasses.replace(decided, plan=plan, pipeline=pipeline, passes=self._passes)

    def dry_compilation(self, plan: Plan) -> DryCompilation:
        if (key := (plan.tp, plan.sp)) not in self._dry_compilations:
            weightless, decisions = self._bind(plan).weightless, self.decisions(plan)
            self._dry_compilations[key] = DryCompilation(
                weightless, decisions, self._layer_pattern, self.target_for, self._is_foreign,
                self._unpadded,
            )  # fmt: skip
        return self._dry_compilations[key]

    def _open(self, model_or_name: Any, plan: Plan) -> _Opened:
        if isinstance(model_or_name, str | os.PathLike):
            return self._open_named(os.fspath(model_or_name), plan)
        name = type(model_or_name).__name__
        if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
            packed = compiled_of(model_or_name).decisions.packed
            return _Opened(name, plain_copy(model_or_name), plan, packed)
        check_model(model_or_name)
        formats = {path: weight.format for path, weight in packed_weights(model_or_name).items()}
        return _Opened(name, analysis_copy(model_or_name), plan, formats)

    def _open_named(self, name: str, plan: Plan) -> _Opened:
        """The model and the plan that `load` would decide on."""
        from lorapass.execution.modality import fit_to_modality
        from lorapass.pretrained import open_pretrained
        from lorapass.pretrained.processor import skeleton_of
        from lorapass.pretrained.quantized.methods import quantization_of

        pretrained = open_pretrained(name)
        plan = dataclasses.replace(plan, **quantization_of(pretrained.config) or {})
        model = skeleton_of(pretrained, self._images)
        formats = pretrained.packed_formats(model)
        plan = fit_to_modality(model, plan, self._images)
        built: Any = model.config
        left_out = pretrained.config.sub_configs.keys() - built.sub_configs.keys()
        lacks_tower = self._images is None and "vision_config" in left_out
        return _Opened(name, analysis_copy(model), plan, formats, lacks_tower)

    def _bind(self, plan: Plan) -> _Bound:
        if plan.tp not in self._bound:
            weightless = analysis_copy(self.weightless)
            decisions = decide(weightless, plan, self._example, packed=self._packed)
            bind_weightless(weightless, decisions)
            self._example = decisions.example
            self._pipelines[_cutting(plan)] = decisions.pipeline
            self._bound[plan.tp] = _Bound(weightless, decisions, WeightBytes(weightless, decisions))
        return self._bound[plan.tp]

    @functools.cached_property
    def _dry_run(self) -> tuple[nn.Module, Program]:
        if self._example is None:
            raise PlanError("pp needs the model's graph, but no guessed input runs: pass example=")
        weightless = analysis_copy(self.weightless)
        separate_trained(weightless, self.plan.train_modules)
        return weightless, dry_run(weightless, [self._example]).program

    @functools.cached_property
    def _layer_pattern(self) -> LayerPattern:
        if self._example is None or self._few_layers is None:
            return LayerPattern()
        return find_layer_pattern(self.weightless, self._example, self._few_layers)


class PeftEvaluator(PlanEvaluator):
    """The evaluator of a PEFT model, which is compiled as it is: nothing is decided or bound."""

    _is_foreign = True

    def _open(self, model_or_name: Any, plan: Plan) -> _Opened:
        weightless, decisions, self._layer_pattern = describe_peft_model(
            model_or_name, peft_plan(plan), self._example, self._few_layers
        )
        self._bound[1] = _Bound(weightless, decisions, WeightBytes(weightless, decisions))
        return _Opened(type(model_or_name).__name__, weightless, decisions.plan, {})


def checked_shape(shape: Any, name: str = "batch_shape") -> tuple[int, int]:
    """A shape as rows and tokens, or a `PlanError`."""
    is_pair = isinstance(shape, tuple | list) and len(shape) == 2
    if not is_pair or not all(type(size) is int and 1 <= size <= MAX_BATCH_SIZE for size in shape):
        raise PlanError(
            f"{name}={shape!r} is invalid: it must be rows and tokens, "
            f"each from 1 to {MAX_BATCH_SIZE:,}"
        )
    return shape[0], shape[1]


def _cutting(plan: Plan) -> tuple[Any, ...]:
    """The settings of a plan on which its stages depend, as a key."""
    return (plan.pp, plan.schedule == "interleaved", plan.cuts) if plan.pp > 1 else ()


def _device_of(model_or_name: Any) -> torch.device:
    """The GPU that has some of a module's parameters, or else the CPU."""
    parameters = model_or_name.parameters() if isinstance(model_or_name, nn.Module) else ()
    return next((each.device for each in parameters if each.is_cuda), torch.device("cpu"))
