"""Under a pipeline, a call of the model only shows which graph to run, and on what."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from lorapass.compiler.auto_recompute import RecomputeChoice
from lorapass.compiler.bf16_imitation import function_of
from lorapass.decide.decisions import Decisions
from lorapass.errors import PlanError
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import SizeValues, known_sizes
from lorapass.passes.ir.values import is_tensor
from lorapass.passes.manager import run_passes
from lorapass.passes.pipeline_parallel.cut_stages import Stage, common_part, cut_stages
from lorapass.passes.recompute import Recompute
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.pipeline_schedules import StageWork


def stages_of(
    program: Program, decisions: Decisions, result: fx.Node, recompute: Recompute
) -> list[Stage]:
    """The stages that compute `result`, with recompute applied to each."""
    pipeline = decisions.pipeline
    stages = cut_stages(program, len(pipeline.costs), result)
    for stage in stages:
        run_passes(stage.program, [recompute])
    return stages


class StagedGraph:
    """The stages of one traced graph."""

    def __init__(self, program: Program, decisions: Decisions, choice: RecomputeChoice) -> None:
        self._program, self._decisions, self._choice = program, decisions, choice
        self._results: Any = program.output.args[0]
        self._stages: dict[tuple[int, bool], dict[int, tuple[Stage, Callable[..., Any]]]] = {}
        common, self._common_results = common_part(program)
        self._run_common = fx.GraphModule(common.module, common.graph).forward

    def record(self, *inputs: Any) -> "RecordedCall":
        """Results that need a stage get stand-ins. Only a scalar can be the loss."""
        values = self._run_common(*inputs) if self._common_results else ()
        known = dict(zip(self._common_results, values, strict=True))
        stand_ins = tuple(
            known.get(result, torch.full(() if _is_scalar(result) else (2,), math.nan))
            for result in self._results
        )
        return RecordedCall(self, inputs, stand_ins)

    def work(
        self,
        calls: Sequence["RecordedCall"],
        loss: Tensor,
        randomness: Callable[[int, int], contextlib.AbstractContextManager[None]],
    ) -> list[StageWork]:
        """This rank's stages. `randomness` takes the numbers of a micro-batch and of a stage."""
        found = [index for index, result in enumerate(calls[-1].results) if result is loss]
        if not found or any(call.graph is not self for call in calls):
            raise PlanError("pp needs the model to compute its loss in one graph for every batch")
        decisions = self._decisions
        known = known_sizes(self._program, calls[0].inputs)
        sizes = SizeValues(known, decisions.plan.tp, decisions.coordinate.tp)
        stages = self._own_stages(found[0], self._choice.make(calls[0].inputs, len(calls)))

        def examples(kinds: Sequence[TensorType]) -> tuple[Tensor, ...]:
            return tuple(
                torch.empty(
                    sizes.of(tensor_type.shape), dtype=tensor_type.dtype, device="meta"
                ).requires_grad_(tensor_type.requires_grad)
                for tensor_type in kinds
            )

        def run(number: int, graph: Any, microbatch: int, *received: Tensor) -> Any:
            with randomness(microbatch, number):
                return graph(*calls[microbatch].inputs, *received)

        return [
            StageWork(n, functools.partial(run, n, graph), examples(s.received), examples(s.sent))
            for n, (s, graph) in stages.items()
        ]

    def _own_stages(
        self, result: int, is_short: bool
    ) -> dict[int, tuple[Stage, Callable[..., Any]]]:
        if (key := (result, is_short)) not in self._stages:
            recompute = self._choice.as_pass(is_short)
            stages = stages_of(self._program, self._decisions, self._results[result], recompute)
            self._stages[key] = {
                number: (stage, function_of(stage.program))
                for number, stage in enumerate(stages)
                if number in self._decisions.own_stages
            }
        return self._stages[key]


@dataclass(frozen=True)
class RecordedCall:
    graph: StagedGraph
    inputs: Sequence[Any]
    results: tuple[Tensor, ...]


def _is_scalar(result: Any) -> bool:
    return is_tensor(result) and math.prod(result.meta["value"].shape) == 1


def scalar_result(program: Program) -> fx.Node:
    """The result that `step` would take for the loss, or else the last."""
    results = [node for node in program.output.all_input_nodes if is_tensor(node)]
    return next(filter(_is_scalar, results), results[-1])
