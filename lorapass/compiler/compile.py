"""`compile_program`, which every backend and `inspect` call, and the backend of a bound model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from lorapass.capture.dynamo import as_program, break_reason, guard_global_hooks
from lorapass.capture.kernel_hooks.rerouting import unbound_scans
from lorapass.compiler.auto_recompute import RecomputeChoice
from lorapass.compiler.compilation import Compilation
from lorapass.compiler.executable import Executable
from lorapass.compiler.local_target import local_target, mark_host_tensors, traced_device
from lorapass.compiler.memory_budget import MemoryBudget
from lorapass.compiler.numbers_check import NumbersCheck
from lorapass.compiler.stage_runner import RecordedCall, StagedGraph
from lorapass.config.plan import Plan
from lorapass.decide.decisions import Decisions
from lorapass.errors import LorapassError, PassError, PlanError
from lorapass.passes.analysis.snapshots import TRACE
from lorapass.passes.analysis.token_dims import mark_token_dims
from lorapass.passes.ir.program import Pass, Program, Skip, Variant
from lorapass.passes.ir.target import TRITON, Target
from lorapass.passes.manager import Observer, Options, PassSelector, labels_of, standard_passes
from lorapass.passes.selection import check_needs_of_graph, select_passes
from lorapass.runtime.memory.glibc import return_freed_pages
from lorapass.runtime.ops.gradient_scale import is_loss_scaled


def compile_program(
    program: Program,
    plan: Plan,
    *,
    passes: PassSelector | None = None,
    target: Target | None = None,
    holders: Mapping[str, tuple[int, ...]] | None = None,
    stages: int | None = None,
    is_foreign: bool = False,
    observe: Observer | None = None,
) -> Compilation:
    """Run a plan's passes on a program from any front end, in place.

    Args:
        program: A graph whose nodes have their types, and whose weights have their names.
        plan: Decides which of the standard passes run, and their settings.
        passes: The user's function from that list to the one to run.
        target: The machine to compile for. By default this one, with the device of the trace.
        holders: Under a pipeline, the stages that have each weight, by its name.
        stages: The number of pipeline stages, if it is not `plan.pp`.
        is_foreign: Whether the adapters and quantized layers are those of PEFT and bitsandbytes.
        observe: Is called with `"trace"` and the program, then with each pass's name after it.
    """
    program.target = target or local_target(plan.precision, traced_device(program))
    if holders:
        program.holders = {n: holders[name] for n, name in program.names.items() if name in holders}
    if is_foreign:
        program.skipped += unbound_scans(program)
    mark_host_tensors(program)
    chosen = passes_for(plan, program.target, passes, stages, is_foreign)
    check_needs_of_graph(program, chosen)
    if observe is not None:
        mark_token_dims(program)
        observe(TRACE, program)
    return Compilation(program, chosen, observe)


def passes_for(
    plan: Plan,
    target: Target,
    passes: PassSelector | None = None,
    stages: int | None = None,
    is_foreign: bool = False,
) -> Sequence[Pass]:
    """The list that `compile_program` runs, given the same arguments."""
    options = Options(
        target,
        is_sharded=plan.tp > 1,
        splits_tokens=plan.sp,
        mc2=plan.mc2,
        stages=stages or plan.pp,
        recomputes_everything=plan.recompute == "full",
        dora=plan.dora,
        is_foreign=is_foreign,
    )
    standard = standard_passes(options)
    return standard if passes is None else select_passes(standard, passes)


def checked_passes(passes: Any, plan: Plan, is_foreign: bool = False) -> list[str]:
    """Refuse a bad `passes=` before the target is known. Returns the names of the passes to run."""
    target = Target(compute_dtype=torch.float16 if plan.precision == "fp16" else torch.float32)
    try:
        return labels_of(passes_for(plan, target, passes, is_foreign=is_foreign))
    except PassError:  # The function may look for a pass that only a GPU's list has.
        return labels_of(passes_for(plan, _target_of_most_passes(plan), passes, None, is_foreign))


def possible_passes(plan: Plan) -> list[str]:
    """The names of the standard passes that run under this plan on some target."""
    return labels_of(passes_for(plan, _target_of_most_passes(plan)))


def _target_of_most_passes(plan: Plan) -> Target:
    """A GPU without bf16, on which `precision="auto"` is fp16."""
    may_be_fp16 = plan.precision in ("auto", "fp16")
    return Target("cuda", TRITON, torch.float16 if may_be_fp16 else torch.float32)


def program_from_dynamo(
    module: fx.GraphModule, inputs: Sequence[Any], names: Mapping[int, str]
) -> Program:
    """The program of a graph that Dynamo hands a backend, with its graph break among the skips."""
    program = as_program(module, inputs, names)
    if reason := break_reason(module):
        program.skipped.append(Skip("graph break", TRACE, f"{reason}; no pass works across it"))
    return program


def raising_when_called(error: LorapassError) -> Executable:
    """What a backend returns in place of raising: Dynamo would wrap the error, or run eagerly."""

    def fail(*inputs: Any) -> NoReturn:
        raise error

    return fail


class Rewriter:
    """The backend of one bound model: it compiles each graph of it under its `decisions`.

    Dynamo's caches hold on to it, so it holds nothing of the model. Under a pipeline, a call of a
    graph computes nothing, and is added to `recorded`. A `check` sees each graph after each pass.
    """

    def __init__(self, decisions: Decisions) -> None:
        self.decisions = decisions
        self.names: Mapping[int, str] = {}
        self.graphs_traced = 0
        self.graphs_run = 0
        self.recorded: list[RecordedCall] = []
        self.check: NumbersCheck | None = None
        self.budget = MemoryBudget(decisions.plan)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Executable:
        """Compile a graph from Dynamo."""
        guard_global_hooks()
        return self.compile(program_from_dynamo(module, inputs, self.names))

    def compile(self, program: Program) -> Executable:
        """Compile a program from any front end, into a function of the graph's inputs."""
        try:
            function = _after_returning_freed_pages(self._compile(program))
        except (PassError, PlanError) as error:
            return raising_when_called(error)
        return function if self.check is None else self.check.before_first_call(function)

    def _compile(self, program: Program) -> Executable:
        decisions = self.decisions
        compilation = compile_program(
            program,
            decisions.plan,
            passes=decisions.passes,
            holders=decisions.holders_by_name,
            stages=len(decisions.pipeline.costs),
            observe=None if self.check is None else self.check.observe,
        )
        self.graphs_traced += 1
        choice = RecomputeChoice(compilation, decisions, self.budget)
        if decisions.plan.pp > 1:
            return functools.partial(self._record, StagedGraph(compilation, decisions, choice))
        is_fp16 = program.target.compute_dtype == torch.float16

        @functools.cache
        def function(is_short: bool, scales_gradients: bool) -> Executable:
            recomputed = choice.chosen if is_short else None
            return compilation.function(Variant(None, recomputed, scales_gradients))

        def run(*inputs: Any) -> Any:
            self.graphs_run += 1
            is_short = choice.make(inputs, decisions.plan.microbatches)
            return function(is_short, is_fp16 and not is_loss_scaled())(*inputs)

        function(False, is_fp16 and not is_loss_scaled())  # The likeliest, as part of the trace.
        return run

    def _record(self, graph: StagedGraph, *inputs: Any) -> Any:
        self.recorded.append(graph.record(*inputs))
        return self.recorded[-1].results


def _after_returning_freed_pages(function: Executable) -> Executable:
    """Before its first call only. What tracing has freed is scattered, and of no use to a step."""
    return_once = functools.cache(return_freed_pages)

    def run(*inputs: Any) -> Any:
        return_once()
        return function(*inputs)

    return run
