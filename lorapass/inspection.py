"""`inspect`: run the compiler on a weightless twin, and compute nothing."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lorapass.capture.dynamo import Traced, first_line, placeholder_results
from lorapass.compiler.bind import bind_twin, weight_names
from lorapass.compiler.bitsandbytes import packed_weights
from lorapass.compiler.decide import decide
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.forward import compiled_of, is_transformed
from lorapass.compiler.huggingface import adopt_checkpointing
from lorapass.compiler.rewriter import rewrite
from lorapass.compiler.staged import scalar_result, stages_of
from lorapass.errors import PassError, PlanError
from lorapass.passes.ir import Program, Skip
from lorapass.passes.parallel.traffic import Collective, collectives_in, collectives_of_stages
from lorapass.passes.siblings import FuseSiblings, sibling_groups
from lorapass.passes.sizes import SizeValues
from lorapass.passes.snapshots import Graphs
from lorapass.plan import Plan
from lorapass.report import Report
from lorapass.runtime.formats import ceil_div
from lorapass.transforming import check_model, checked_plan, describe_kernel, plain_twin, twin_of

DEFAULT_BATCH_SHAPE = (4, 512)


def inspect(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    example: Mapping[str, Any] | None = None,
    batch_shape: tuple[int, int] = DEFAULT_BATCH_SHAPE,
) -> Report:
    """What `plan` does to a model. It changes nothing and needs no weights.

    For a transformed model, `plan` defaults to the one that it was transformed with. Bytes are
    for a batch of `batch_shape` rows and tokens.
    """
    if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
        decided = compiled_of(model_or_name).decisions
        plan, example = plan or decided.plan, example or decided.example
    plan = checked_plan(plan)
    kernel = describe_kernel(plan, torch.device("cpu"))
    name, twin, plan, packed = _subject(model_or_name, plan)
    decisions = decide(twin, plan, example, packed=packed)
    bind_twin(twin, decisions)
    recording = _Recording(twin, decisions, batch_shape)
    recording.trace()
    skipped = list(dict.fromkeys([*decisions.skipped, *recording.skipped]))
    return Report(
        name,
        kernel,
        decisions,
        skipped,
        recording.fused,
        recording.graphs,
        batch_shape,
        recording.collectives,
    )


def _subject(model_or_name: Any, plan: Plan) -> tuple[str, nn.Module, Plan, dict[str, Any]]:
    """Its name, a plain twin, the plan that its config allows, and its packed formats."""
    if isinstance(model_or_name, str | os.PathLike):
        from lorapass.pretrained import open_pretrained
        from lorapass.pretrained.packed import quantization_of

        pretrained = open_pretrained(model_or_name)
        plan = dataclasses.replace(plan, **quantization_of(pretrained.config) or {})
        return os.fspath(model_or_name), twin_of(pretrained.skeleton()), plan, {}
    name = type(model_or_name).__name__
    if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
        return name, plain_twin(model_or_name), plan, {}
    check_model(model_or_name)
    formats = {path: weight.format for path, weight in packed_weights(model_or_name).items()}
    return name, twin_of(model_or_name), plan, formats


class _Recording:
    """A Dynamo backend that keeps what the passes do, and runs none of it."""

    def __init__(self, twin: nn.Module, decisions: Decisions, batch_shape: tuple[int, int]) -> None:
        self._twin, self._decisions = twin, decisions
        self._names = weight_names(twin, decisions)
        plan = decisions.plan
        rows = ceil_div(batch_shape[0], plan.dp * plan.microbatches)
        self._microbatch_shape = (rows, batch_shape[1])
        self.collectives: list[Collective] = []
        self.graphs = Graphs()
        self.skipped: list[Skip] = []
        self.fused: list[list[str]] = []

    def trace(self) -> None:
        example = self._decisions.example
        if example is None:
            return
        self._twin.train()
        adopt_checkpointing(self._twin)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                Traced(self._twin.forward, self._backend, self._decisions.plan.pp > 1)(**example)
        except (PassError, PlanError):
            raise
        except Exception as error:
            self.skipped.append(Skip("model", "trace", f"it stopped early: {first_line(error)}"))

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        stand_in = placeholder_results(module)
        program = rewrite(
            module,
            inputs,
            self._decisions.plan,
            self._names,
            self._observe,
            holders=self._decisions.holders_by_name,
        )
        self._list_collectives(program, inputs)
        self.skipped += program.skipped
        return stand_in

    def _list_collectives(self, program: Program, inputs: Sequence[Any]) -> None:
        found = list(collectives_in(program))
        if self._decisions.plan.pp > 1:
            stages = stages_of(program, self._decisions, scalar_result(program))
            found = list(collectives_of_stages(stages))
            self.graphs.record_stages([stage.program for stage in stages])
        sizes = SizeValues(program, inputs, self._decisions.plan.tp, 0)
        example = (v for v in (self._decisions.example or {}).values() if isinstance(v, Tensor))
        # A dynamic size that was the example's rows, or its tokens, becomes the batch's.
        asked = dict(
            zip(next(example, torch.empty(())).shape, self._microbatch_shape, strict=False)
        )
        sizes.known = {symbol: asked.get(size, size) for symbol, size in sizes.known.items()}
        self.graphs.record_sizes(sizes)
        for collective in found:
            with contextlib.suppress(TypeError):  # Its size depends on data.
                collective = collective._replace(bytes=sizes.of(collective.bytes))
            self.collectives.append(collective)

    def _observe(self, step: str, program: Program) -> None:
        self.graphs.record(step, program)
        if step == FuseSiblings.name:
            self.fused += sibling_groups(program)
