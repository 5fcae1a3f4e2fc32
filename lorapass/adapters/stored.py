"""An adapter folder, checked against the decisions for a model."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lorapass.adapters.base_weights import frozen_shapes
from lorapass.adapters.keys import MAGNITUDE, PREFIX, UNADAPTED, WRAPPED, A, entries_of
from lorapass.config.plan import Plan
from lorapass.decide.checkpoint_names import Naming, saved_part
from lorapass.decide.decisions import Decisions
from lorapass.decide.find_linears import is_linear_by_class
from lorapass.decide.match_targets import matches, matches_stack
from lorapass.errors import AdapterError, PlanError
from lorapass.notices import notice
from lorapass.peft_format.files import (
    CONFIG_FILE,
    KEEP_EXPERTS,
    WEIGHTS_FILE,
    AdapterMetadata,
    adapted_modules,
    read_config,
    read_weights,
)
from lorapass.peft_format.lora_config import not_implemented, settings_of
from lorapass.runtime.quant.four_bit import FourBit
from lorapass.runtime.quant.registry import FORMATS
from lorapass.utils.fingerprints import differ

# What a config says of a head that its checkpoint does not have.
HEAD_SETTINGS = ("id2label", "problem_type", "pad_token_id")
# For a trained module that was resized, PEFT also stores both halves of its wrapper.
_SECOND_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
# Before a LoRA tensor, it tells one parameter of a module from another.
_UNDER_WRAPPER = re.compile(r"\.base_layer(?=\.)(?!.*\.lora_[AB]\.weight$)")
_TRAINED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SHAPING = (
    *("rank", "alpha", "rslora", "dora"),
    *("rank_pattern", "alpha_pattern", "train_modules"),
)


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter as it was read: its own tensors, and those that its base lacks, such as a head."""

    folder: Path
    plan: Plan
    tensors: dict[str, Tensor]
    record: AdapterMetadata
    config: Mapping[str, Any] = field(default_factory=dict)
    allows_other_base: bool = False

    @classmethod
    def read(cls, folder: Path, allow_other_base: bool = False) -> Self:
        config = read_config(folder / CONFIG_FILE)
        stored = cls.of(folder, config, *read_weights(folder))
        return dataclasses.replace(stored, allows_other_base=allow_other_base)

    @classmethod
    def of(
        cls,
        folder: Path,
        config: Mapping[str, Any],
        tensors: dict[str, Tensor],
        record: AdapterMetadata,
    ) -> Self:
        """The adapter that the contents of a folder's two files describe."""
        where = str(folder / CONFIG_FILE)
        try:
            plan = Plan(**settings_of(record.with_folded(config), where, is_trained=True))
        except PlanError as error:
            raise AdapterError(f"{where}: {error}") from None
        if embedding := next((key for key in tensors if ".lora_embedding_" in key), None):
            raise not_implemented(folder, f"LoRA on an embedding ({embedding})")
        tensors = {
            _plain_key(key): tensor
            for key, tensor in tensors.items()
            if not _SECOND_COPY.search(key) and key not in record.folded
        }
        return cls(folder, plan, tensors, record, config)

    def for_model(self, model: nn.Module) -> Self:
        """The adapter under the model's own paths, if it has those of the declared class."""
        naming = Naming.of(model, saved_part(model, ()))
        modules, paths = dict(model.named_modules()), adapted_modules(self.tensors)
        if sum(naming.in_model(path) in modules for path in paths) <= len(paths & modules.keys()):
            return self
        tensors = {
            PREFIX + naming.in_model(k.removeprefix(PREFIX)): t for k, t in self.tensors.items()
        }
        base = {naming.in_model(path): text for path, text in self.record.base.items()}
        record = dataclasses.replace(self.record, base=base)
        plan = naming.plan_in_model(self.plan)
        return dataclasses.replace(self, plan=plan, tensors=tensors, record=record)

    def with_target_parameters(self, stacks: Sequence[str]) -> Self:
        """The adapter with `target_parameters`, where only its keys tell which `stacks` it adapts.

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
        linears |= stored & {path for path, _ in model.named_parameters()}
        names = {name for name in asked if not matches(plan.exclude, name)} | linears
        if not names | weights:
            key = f"{PREFIX}{min(stored)}{A}"
            shape = list(self.tensors[key].shape) if key in self.tensors else "absent"
            raise self._mismatch(key, shape, "absent")
        settings = {name: getattr(plan, name) for name in _SHAPING}
        keeps_experts = base.keep_experts or KEEP_EXPERTS in self.record.plan_settings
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
        stored = self.tensors.get(PREFIX + path)
        return len(stored) if stored is not None and stored.ndim else None

    def frozen_tensors(self, model: nn.Module, decisions: Decisions) -> dict[str, Tensor]:
        """Its tensors that replace a frozen parameter or a buffer, by their paths in the model."""
        paths = sorted(frozen_shapes(model, decisions))
        return {p: self.tensors[PREFIX + p] for p in paths if PREFIX + p in self.tensors}

    def differs(self, path: str, sample: str) -> bool:
        """Whether that is a sample of other values than it was trained on."""
        return path in self.record.base and differ(self.record.base[path], sample)

    def check_codes(self, quant: str) -> None:
        """Refuse NF4 for FP4 or the reverse, which differ more than each from the original."""
        trained_on = self.record.quantization.get("quant")
        four_bit = [name for name, each in FORMATS.items() if issubclass(each, FourBit)]
        if quant != trained_on and quant in four_bit and trained_on in four_bit:
            self.refuse_base(f"its codes were {trained_on}, and these are {quant}")

    def refuse_base(self, evidence: str) -> None:
        if self.allows_other_base:
            notice(f"{self.folder} was trained on another base, and is used here as asked")
            return
        name = self.config.get("base_model_name_or_path")
        raise AdapterError(
            f"{self.folder} was trained on another base{f' ({name})' if name else ''}: {evidence}. "
            "To use it here all the same, pass --allow-other-base, or in Python "
            "allow_other_base=True to load_adapter"
        )

    def check(self, model: nn.Module, decisions: Decisions) -> None:
        """Refuse an adapter whose keys, shapes, dtypes or scales do not fit, or is not finite."""
        shapes = {entry.key: entry.shape for entry in entries_of(decisions)}
        own = {key: self.tensors[key] for key in shapes if key in self.tensors}
        frozen = {PREFIX + path: shape for path, shape in frozen_shapes(model, decisions).items()}
        shapes |= {key: shape for key, shape in frozen.items() if key in self.tensors}
        for key in [*shapes, *self.tensors]:
            if key not in shapes and _has_constant(model, key, self.tensors[key]):
                continue
            ours = list(shapes[key]) if key in shapes else "absent"
            theirs = list(self.tensors[key].shape) if key in self.tensors else "absent"
            if ours != theirs:
                raise self._mismatch(key, theirs, ours)
        for key, tensor in own.items():
            if tensor.dtype not in _TRAINED_DTYPES:
                raise self._mismatch(key, tensor.dtype, torch.float32)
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
        check_finite(own, f"{self.folder} was not loaded")
        check_finite(self.tensors, f"{self.folder} was not loaded", allows_infinity=True)


def _has_constant(model: nn.Module, key: str, values: Tensor) -> bool:
    """Whether the model has these values outside its state, where a trace of it has a buffer."""
    held: Any = model
    for name in key.removeprefix(PREFIX).split("."):
        held = getattr(held, name, None)
    is_real = type(held) is Tensor and not held.is_meta
    return is_real and torch.equal(held.cpu().to(values.dtype), values.cpu())


def _plain_key(key: str) -> str:
    key = _UNDER_WRAPPER.sub("", key.removesuffix(UNADAPTED))
    return key.replace(f"{MAGNITUDE}.weight", MAGNITUDE)


def check_finite(
    tensors: Mapping[str, Tensor], consequence: str, allows_infinity: bool = False
) -> None:
    """Refuse NaN and, unless the tensors are frozen and may be masks, infinity."""
    for key, tensor in tensors.items():
        if tensor.isnan().any() if allows_infinity else not tensor.isfinite().all():
            raise AdapterError(f"{key} holds NaN or infinity: {consequence}")
