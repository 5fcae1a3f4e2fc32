"""`train --adapter`: a run that starts from a stored adapter's settings and values."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lorapass.adapters.folders import run_of
from lorapass.adapters.state import load_stored
from lorapass.adapters.stored import StoredAdapter
from lorapass.api.load import PretrainedSource
from lorapass.config.plan import Plan
from lorapass.config.plan_file import read_plan
from lorapass.data.options import flag_of
from lorapass.distributed.agreement import failing_together
from lorapass.errors import AdapterError, PlanError
from lorapass.peft_format.files import CONFIG_FILE, WEIGHTS_FILE, read_header
from lorapass.training.run_folder import PLAN_FILE
from lorapass.training.settings import TrainingSettings

# What the stored values mean depends on these.
_SHAPE = (
    *("rank", "alpha", "rslora", "dora", "rank_pattern", "alpha_pattern"),
    *("targets", "exclude", "target_parameters", "train_modules"),
)


def plan_from_adapter(
    adapter: Path,
    plan_file: Path | None,
    flags: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> Plan:
    """The plan for training a stored adapter further.

    The adapter's settings win over the file's, and flags over both, but not on its shape.
    """
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (adapter / name).is_file():
            raise AdapterError(f"--adapter {adapter} is not a folder with {name}")
    stored = Plan.from_peft(adapter)
    shape = {name: getattr(stored, name) for name in _SHAPE}
    _refuse_another_shape(adapter, stored, {n: flags[n] for n in _SHAPE if n in flags})
    # As for generate and merge, a base is not quantized unless something says how.
    base = read_header(adapter)[1].plan_settings or ({} if plan_file else {"quant": "none"})
    return read_plan(plan_file, {"dropout": stored.dropout, **base, **flags, **shape}, defaults)


def _refuse_another_shape(adapter: Path, stored: Plan, flags: Mapping[str, Any]) -> None:
    """Refuse flags that change the adapter's shape. Those that trained it may be repeated."""
    spellings = [stored]
    if flags and (plan_file := run_of(adapter) / PLAN_FILE).is_file():
        spellings.append(read_plan(plan_file))
    for name, value in flags.items():
        if not any(_is_same(value, getattr(plan, name)) for plan in spellings):
            flag = flag_of(name)
            raise PlanError(
                f"{flag} is {value!r}, but {getattr(stored, name)!r} in --adapter {adapter}, whose "
                f"values fit no other: leave {flag} out"
            )


def _is_same(given: Any, stored: Any) -> bool:
    are_names = isinstance(given, list | tuple) and isinstance(stored, tuple)
    return bool(set(given) == set(stored) if are_names else given == stored)


def adapter_fingerprint(adapter: Path) -> str:
    with (adapter / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_with_adapter(
    settings: TrainingSettings, adapter: Path, plan: Plan, device: torch.device, images: bool | None
) -> Any:
    """Load the base and the adapter, which is checked before any weight. A collective call."""
    with failing_together(plan.world_size > 1):
        stored = StoredAdapter.read(adapter, settings.allow_other_base)
    base = PretrainedSource(settings.model, device, images)
    base.compile(base.prepare_for(stored, plan))
    load_stored(base.model, stored)
    return base.model.train()
