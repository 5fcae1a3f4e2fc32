"""An adapter folder, checked against the decisions for a model."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from lorapass.adapter_files import CONFIG_FILE, WEIGHTS_FILE, read_config, read_tensors
from lorapass.adapter_keys import MAGNITUDE, PREFIX, entries_of
from lorapass.compiler.decisions import Decisions
from lorapass.errors import AdapterError, PlanError
from lorapass.peft_config import settings_of
from lorapass.plan import Plan

_ADAPTED = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight")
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
            key.replace(".base_layer.", ".").replace(f"{MAGNITUDE}.weight", MAGNITUDE): tensor
            for key, tensor in read_tensors(folder).items()
        }
        return cls(folder, plan, tensors)

    def plan_on(self, base: Plan) -> Plan:
        """`base` with this adapter's shape."""
        # The tensors say which layers have adapters, however the config selected them.
        names = sorted({match[1] for key in self.tensors if (match := _ADAPTED.fullmatch(key))})
        if not names:
            raise AdapterError(f"{self.folder / WEIGHTS_FILE} holds no LoRA tensor")
        shape = {name: getattr(self.plan, name) for name in _SHAPING}
        return dataclasses.replace(base, **shape, targets=names, exclude=())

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
                raise AdapterError(
                    f"{self.folder} does not fit this model and plan: {key} is {theirs} in the "
                    f"file and {ours} in the model"
                )
        for site in (site for site in decisions.sites if site.rank):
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
