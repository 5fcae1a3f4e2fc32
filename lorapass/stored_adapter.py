"""An adapter folder, checked against the decisions for a model."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from lorapass.adapter_files import (
    CONFIG_FILE,
    KEEP_EXPERTS,
    WEIGHTS_FILE,
    adapted_modules,
    read_config,
    read_header,
    read_tensors,
)
from lorapass.adapter_keys import MAGNITUDE, PREFIX, WRAPPED, A, entries_of
from lorapass.compiler.decisions import Decisions
from lorapass.compiler.linears import is_linear_by_class
from lorapass.compiler.targets import matches, matches_stack
from lorapass.errors import AdapterError, PlanError
from lorapass.peft_config import settings_of
from lorapass.plan import Plan

# For a trained module that was resized, PEFT also stores both halves of its wrapper.
_SECOND_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
# Before a LoRA tensor, it tells one parameter of a module from another.
_UNDER_WRAPPER = re.compile(r"\.base_layer(?=\.)(?!.*\.lora_[AB]\.weight$)")
_SHAPING = (
    *("rank", "alpha", "rslora", "dora"),
    *("rank_pattern", "alpha_pattern", "train_modules"),
)


@dataclass(frozen=True)
class StoredAdapter:
    """Beside its own tensors, PEFT stores an embedding or head that is adapted or was resized."""

    folder: Path
    plan: Plan
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> Self:
        where = str(folder / CONFIG_FILE)
        try:
            plan = Plan(**settings_of(read_config(folder / CONFIG_FILE), where, is_trained=True))
        except PlanError as error:
            raise AdapterError(f"{where}: {error}") from None
        tensors = {
            _UNDER_WRAPPER.sub("", key).replace(f"{MAGNITUDE}.weight", MAGNITUDE): tensor
            for key, tensor in read_tensors(folder).items()
            if not _SECOND_COPY.search(key)
        }
        return cls(folder, plan, tensors)

    def naming(self, stacks: Sequence[str]) -> Self:
        """A config need not have `target_parameters`: the keys tell which `stacks` are adapted.

        Where a module has more stacks than adapters, `target_modules` chooses among them.
        """
        if self.plan.target_parameters:
            return self
        stored, named = adapted_modules(self.tensors), []
        for module in sorted({path.rpartition(".")[0] for path in stacks} & stored):
            own = [path for path in stacks if path.rpartition(".")[0] == module]
            has_all = module + WRAPPED * (len(own) - 1) in stored
            named += [path for path in own if has_all or matches_stack(self.plan.targets, path)]
        plan = dataclasses.replace(self.plan, target_parameters=named)
        return dataclasses.replace(self, plan=plan)

    def plan_on(self, base: Plan, model: nn.Module) -> Plan:
        """`base` with this adapter's shape. Where it does not fit `model`, `check` says how."""
        stored = adapted_modules(self.tensors)
        if not stored:
            raise AdapterError(f"{self.folder / WEIGHTS_FILE} holds no LoRA tensor")
        modules, plan = dict(model.named_modules()), self.plan
        asked = {
            name
            for name, module in modules.items()
            if is_linear_by_class(module) and matches(plan.targets, name)
        }
        weights = {
            path
            for path, parameter in model.named_parameters()
            if parameter.ndim in (2, 3) and matches(plan.target_parameters, path)
        }
        linears = (stored & set(modules)) - {path.rpartition(".")[0] for path in weights}
        names = {name for name in asked if not matches(plan.exclude, name)} | linears
        if not names | weights:
            key = f"{PREFIX}{min(stored)}{A}"
            shape = list(self.tensors[key].shape) if key in self.tensors else "absent"
            raise self._mismatch(key, shape, "absent")
        settings = {name: getattr(plan, name) for name in _SHAPING}
        keeps_experts = base.keep_experts or KEEP_EXPERTS in read_header(self.folder)[1]
        return dataclasses.replace(
            base, **settings, targets=sorted(names), exclude=(), target_parameters=sorted(weights),
            keep_experts=keeps_experts,
        )  # fmt: skip

    def _mismatch(self, key: str, theirs: object, ours: object) -> AdapterError:
        return AdapterError(
            f"{self.folder} does not fit this model and plan: {key} is {theirs} in the file and "
            f"{ours} in the model"
        )

    def rows_of(self, path: str) -> int | None:
        """How many rows it stores for the model's parameter, if it stores that."""
        return len(self.tensors[PREFIX + path]) if PREFIX + path in self.tensors else None

    def frozen_tensors(self, decisions: Decisions) -> dict[str, Tensor]:
        """By their paths in the model: those that replace a frozen, unquantized parameter."""
        quantized = {site.parameter for site in decisions.sites if site.site.format.is_quantized}
        paths = decisions.parameters.keys() - quantized - set(decisions.trained)
        return {p: self.tensors[PREFIX + p] for p in sorted(paths) if PREFIX + p in self.tensors}

    def check(self, decisions: Decisions) -> None:
        shapes = {entry.key: entry.shape for entry in entries_of(decisions)}
        shapes |= {
            PREFIX + p: decisions.parameters[p].shape for p in self.frozen_tensors(decisions)
        }
        for key in [*shapes, *self.tensors]:
            ours = list(shapes[key]) if key in shapes else "absent"
            theirs = list(self.tensors[key].shape) if key in self.tensors else "absent"
            if ours != theirs:
                raise self._mismatch(key, theirs, ours)
        for site in (site for site in decisions.sites if site.rank):
            # A key names only the stack's module.
            if site.site.experts and not matches(self.plan.target_parameters, site.parameter):
                raise self._mismatch(f"the adapter of {site.parameter}", "absent", "present")
            if not math.isclose(self.plan.scale_of(site.name), site.site.scale):
                raise AdapterError(
                    f"{self.folder} scales {site.name} by {self.plan.scale_of(site.name):g} (r="
                    f"{self.plan.rank_of(site.name)}, lora_alpha={self.plan.alpha_of(site.name):g},"
                    f" use_rslora={self.plan.rslora}), but the plan by {site.site.scale:g}"
                )
        check_finite(self.tensors, f"{self.folder} was not loaded")


def check_finite(tensors: dict[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise AdapterError(f"{key} holds NaN or infinity: {consequence}")
