"""A weightless model under any number of plans, each part of the work done once."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from lorapass.analysis.dry_compile import DryCompilation
from lorapass.bind.bind import bind_weightless
from lorapass.bind.bitsandbytes import packed_weights
from lorapass.capture.dry_run import dry_run
from lorapass.capture.repeated_layers import LayerPattern, find_layer_pattern
from lorapass.config.plan import Plan, checked_plan
from lorapass.costs.estimate import Estimate, estimate
from lorapass.costs.hardware import Hardware
from lorapass.costs.weight_bytes import HeldBytes, WeightBytes
from lorapass.decide.decide import decide
from lorapass.decide.decisions import Decisions, Pipeline
from lorapass.decide.pipeline_parallel import decide_stages
from lorapass.decide.train_modules import separate_trained
from lorapass.errors import PlanError
from lorapass.execution.compiled_model import compiled_of, is_transformed
from lorapass.execution.plain_model import analysis_copy, check_model, plain_copy
from lorapass.passes.ir.program import Program
from lorapass.peft_format.lora_config import QUANTIZATION

DEFAULT_BATCH_SHAPE = (4, 512)
MAX_BATCH_SIZE = 10**9
# A timeline has two entries for each micro-batch on each stage, and a report one for each rank.
MAX_PASSES = MAX_RANKS = 2**17


class _Bound(NamedTuple):
    weightless: nn.Module
    decisions: Decisions
    weight_bytes: WeightBytes


class PlanEvaluator:
    """Its plans may differ from the first in layout, micro-batches and recompute.

    The model is decided once for each `tp`, and traced once for each `tp` and `sp`. With more than
    `few_layers` layers, those that repeat are left out of the traces.
    """

    def __init__(
        self,
        model_or_name: nn.Module | str | os.PathLike[str],
        plan: Plan | None,
        example: Mapping[str, Any] | None = None,
        hardware: Hardware | None = None,
        few_layers: int | None = 0,
    ) -> None:
        if hardware is not None and not isinstance(hardware, Hardware):
            raise PlanError(f"expected a lorapass.Hardware, not a {type(hardware).__name__}")
        if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
            decided = compiled_of(model_or_name).decisions
            plan, example = plan or decided.plan, example or decided.example
        self.hardware, self._example, self._few_layers = hardware or Hardware(), example, few_layers
        plan = checked_plan(plan)
        self.name, self.weightless, self.plan, self._packed = _subject(model_or_name, plan)
        self._bound: dict[int, _Bound] = {}
        self._dry_compilations: dict[tuple[int, bool], DryCompilation] = {}
        self._pipelines: dict[tuple[Any, ...], Pipeline] = {(): Pipeline()}
        self._held: dict[tuple[Any, ...], list[list[HeldBytes]]] = {}

    def estimate(self, plan: Plan, batch_shape: tuple[int, int], memory: int | None) -> Estimate:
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
        return estimate(graph, decisions, self._held[key], batch_shape, device, memory)

    def decisions(self, plan: Plan) -> Decisions:
        decided = self._bind(plan).decisions
        if (key := _cutting(plan)) not in self._pipelines:
            self._pipelines[key], _ = decide_stages(
                *self._dry_run, decided.sites, decided.trained, plan
            )
        fixed = {name: getattr(decided.plan, name) for name in QUANTIZATION}
        plan = dataclasses.replace(plan, **fixed)
        return dataclasses.replace(decided, plan=plan, pipeline=self._pipelines[key])

    def dry_compilation(self, plan: Plan) -> DryCompilation:
        if (key := (plan.tp, plan.sp)) not in self._dry_compilations:
            weightless, decisions = self._bind(plan).weightless, self.decisions(plan)
            decisions = dataclasses.replace(decisions, plan=self.hardware.plan_for(decisions.plan))
            self._dry_compilations[key] = DryCompilation(weightless, decisions, self._layer_pattern)
        return self._dry_compilations[key]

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


def checked_shape(shape: Any) -> tuple[int, int]:
    is_pair = isinstance(shape, tuple | list) and len(shape) == 2
    if not is_pair or not all(type(size) is int and 1 <= size <= MAX_BATCH_SIZE for size in shape):
        raise PlanError(
            f"batch_shape={shape!r} is invalid: it must be rows and tokens, "
            f"each from 1 to {MAX_BATCH_SIZE:,}"
        )
    return shape[0], shape[1]


def _cutting(plan: Plan) -> tuple[Any, ...]:
    """All that the stages depend on."""
    return (plan.pp, plan.schedule == "interleaved", plan.cuts) if plan.pp > 1 else ()


def _subject(model_or_name: Any, plan: Plan) -> tuple[str, nn.Module, Plan, dict[str, Any]]:
    """Its name, a plain twin, the plan that its config allows, and its packed formats."""
    if isinstance(model_or_name, str | os.PathLike):
        from lorapass.pretrained import open_pretrained
        from lorapass.pretrained.tensors.bitsandbytes_files import quantization_of

        pretrained = open_pretrained(model_or_name)
        plan = dataclasses.replace(plan, **quantization_of(pretrained.config) or {})
        return os.fspath(model_or_name), analysis_copy(pretrained.skeleton()), plan, {}
    name = type(model_or_name).__name__
    if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
        return name, plain_copy(model_or_name), plan, {}
    check_model(model_or_name)
    formats = {path: weight.format for path, weight in packed_weights(model_or_name).items()}
    return name, analysis_copy(model_or_name), plan, formats
