"""`inspect`: run the compiler on a weightless twin, and compute nothing."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from lorapass.capture.dynamo import Traced, first_line, placeholder_results
from lorapass.compiler.bind import bind_twin, stored_weights
from lorapass.compiler.decide import Decisions, decide
from lorapass.compiler.forward import compiled_of, is_transformed
from lorapass.compiler.huggingface import adopt_checkpointing
from lorapass.compiler.layers import unbind_weights
from lorapass.compiler.rewriter import rewrite
from lorapass.errors import PassError
from lorapass.passes.ir import Program, Skip
from lorapass.passes.printing import format_program
from lorapass.passes.siblings import FuseSiblings, sibling_groups
from lorapass.plan import Plan
from lorapass.report import Report
from lorapass.transforming import check_model, checked_plan, describe_kernel, twin_of


def inspect(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    example: Mapping[str, Any] | None = None,
) -> Report:
    """What `plan` does to a model. It changes nothing and needs no weights.

    For a transformed model, `plan` defaults to the one that it was transformed with.
    """
    if isinstance(model_or_name, nn.Module) and is_transformed(model_or_name):
        decided = compiled_of(model_or_name).decisions
        plan, example = plan or decided.plan, example or decided.example
    plan = checked_plan(plan)
    kernel = describe_kernel(plan, torch.device("cpu"))
    name, twin = _plain_twin(model_or_name)
    decisions = decide(twin, plan, example)
    bind_twin(twin, decisions)
    recording = _Recording(twin, decisions)
    recording.trace()
    graphs = {step: "\n-- next graph --\n".join(texts) for step, texts in recording.texts.items()}
    skipped = list(dict.fromkeys([*decisions.skipped, *recording.skipped]))
    return Report(name, kernel, decisions, skipped, recording.fused, graphs)


def _plain_twin(model_or_name: Any) -> tuple[str, nn.Module]:
    if isinstance(model_or_name, str | os.PathLike):
        from lorapass.pretrained import open_pretrained

        return os.fspath(model_or_name), twin_of(open_pretrained(model_or_name).skeleton())
    if not (isinstance(model_or_name, nn.Module) and is_transformed(model_or_name)):
        check_model(model_or_name)
    twin = twin_of(model_or_name)
    if is_transformed(twin):
        compiled_of(twin).uninstall()
        for module in twin.modules():
            unbind_weights(module)
    return type(twin).__name__, twin


class _Recording:
    """A Dynamo backend that keeps what the passes do, and runs none of it."""

    def __init__(self, twin: nn.Module, decisions: Decisions) -> None:
        self._twin, self._decisions = twin, decisions
        self._names = {id(weight): name for name, weight in stored_weights(twin, decisions)}
        self.texts: dict[str, list[str]] = defaultdict(list)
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
                Traced(self._twin.forward, self._backend)(**example)
        except PassError:
            raise
        except Exception as error:
            self.skipped.append(Skip("model", "trace", f"it stopped early: {first_line(error)}"))

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        stand_in = placeholder_results(module)
        program = rewrite(module, inputs, self._decisions.plan, self._names, self._observe)
        self.skipped += program.skipped
        return stand_in

    def _observe(self, step: str, program: Program) -> None:
        self.texts[step].append(format_program(program))
        if step == FuseSiblings.name:
            self.fused += sibling_groups(program)
