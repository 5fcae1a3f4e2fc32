"""The Dynamo backend: run the passes on each graph, and report what they leave."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lorapass.capture.dynamo import as_program, break_reason, guard_global_hooks
from lorapass.compiler.auto_recompute import MemoryBudget, RecomputeChoice
from lorapass.compiler.bf16_imitation import function_of
from lorapass.compiler.local_target import local_target, mark_host_tensors, traced_device
from lorapass.compiler.stage_runner import RecordedCall, StagedGraph
from lorapass.config.plan import Plan
from lorapass.decide.decisions import Decisions
from lorapass.notices import notice
from lorapass.passes.analysis.token_dims import mark_token_dims
from lorapass.passes.ir.program import Pass, Program, Skip
from lorapass.passes.manager import Options, run_passes, standard_passes
from lorapass.passes.padding.skip_dead_tokens import SOME_PADDING
from lorapass.passes.precision.scale_gradients import needs_scaling, with_scaled_gradients
from lorapass.passes.recompute import Recompute, copy_of
from lorapass.runtime.ops.gradient_scale import is_loss_scaled
from lorapass.runtime.ops.linear.site import compute_dtype_for


def passes_for(plan: Plan, device: torch.device, is_foreign: bool) -> list[Pass]:
    return standard_passes(
        Options(
            compute_dtype_for(plan.precision, device),
            autocast=torch.is_autocast_enabled(device.type),
            # A pipeline recomputes within each stage, once they are cut.
            recompute=None if plan.pp > 1 else plan.recompute == "full",
            is_sharded=plan.tp > 1,
            splits_tokens=plan.sp,
            mc2=plan.mc2,
            dora=plan.dora,
            is_foreign=is_foreign,
        )
    )


def rewrite(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    plan: Plan,
    names: Mapping[int, str],
    observe: Callable[[str, Program], None] | None = None,
    is_foreign: bool = False,
    holders: Mapping[str, tuple[int, ...]] | None = None,
    before_recompute: Callable[[Program], None] | None = None,
) -> Program:
    """Run the plan's passes on a graph from Dynamo. `observe` sees it as traced and after each."""
    program = as_program(module, inputs, names)
    program.target = local_target(plan.precision, traced_device(program))
    mark_host_tensors(program)
    mark_token_dims(program)
    if holders:
        program.holders = {n: holders[name] for n, name in program.names.items() if name in holders}
    if reason := break_reason(module):
        program.skipped.append(Skip("graph break", "trace", f"{reason}; no pass works across it"))
    if observe is not None:
        observe("trace", program)
    passes = passes_for(plan, traced_device(program), is_foreign)
    run_passes(program, [each for each in passes if not isinstance(each, Recompute)], observe)
    if before_recompute is not None:
        before_recompute(program)
    run_passes(program, [each for each in passes if isinstance(each, Recompute)], observe)
    return program


def announce_skips(program: Program) -> None:
    """Padding that is computed is told of when a batch has some."""
    for skip in program.skipped:
        if skip.name != SOME_PADDING:
            notice(f"{skip.name}: {skip.reason}")


class Rewriter:
    """Dynamo's caches hold on to it, so it holds nothing of the model."""

    def __init__(self, decisions: Decisions) -> None:
        self.decisions = decisions
        self.names: Mapping[int, str] = {}
        self.graphs_traced = 0
        self.graphs_run = 0
        self.recorded: list[RecordedCall] = []
        self._room = MemoryBudget(decisions.plan)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        guard_global_hooks()
        program = rewrite(
            module, inputs, self.decisions.plan, self.names, holders=self.decisions.holders_by_name
        )
        announce_skips(program)
        self.graphs_traced += 1
        choice = RecomputeChoice(program, self.decisions, self._room)
        if self.decisions.plan.pp > 1:
            return functools.partial(self._record, StagedGraph(program, self.decisions, choice))
        is_fp16 = needs_scaling(program)

        @functools.cache
        def function(is_short: bool, scales: bool) -> Callable[..., Any]:
            variant = copy_of(program) if is_short else program
            if is_short:
                run_passes(variant, [choice.as_pass(is_short)])
            return function_of(with_scaled_gradients(variant) if scales else variant)

        def run(*inputs: Any) -> Any:
            self.graphs_run += 1
            is_short = choice.make(inputs, self.decisions.plan.microbatches)
            return function(is_short, is_fp16 and not is_loss_scaled())(*inputs)

        return run

    def _record(self, graph: StagedGraph, *inputs: Any) -> Any:
        self.recorded.append(graph.record(*inputs))
        return self.recorded[-1].results
