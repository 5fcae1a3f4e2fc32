"""The plan that an adapter was trained under, for the commands that use one."""

from pathlib import Path
from typing import Any

from lorapass.errors import AdapterError
from lorapass.notices import notice
from lorapass.plan import QUANTIZATION, Plan
from lorapass.plan_file import read_plan
from lorapass.training.run_folder import PLAN_FILE

# The settings that outlive training. The adapter's own config gives its shape.
BASE_SETTINGS = (*QUANTIZATION, "precision", "seed")


def base_plan(adapter: Path | None, flags: dict[str, Any]) -> Plan:
    if adapter is not None and not adapter.is_dir():
        raise AdapterError(f"--adapter {adapter} is not a folder")
    saved: dict[str, Any] = {"quant": "none"}
    if adapter is not None and (adapter / PLAN_FILE).exists():
        trained = read_plan(adapter / PLAN_FILE)
        saved = {name: getattr(trained, name) for name in BASE_SETTINGS}
    elif adapter is not None and (recorded := _recorded_quantization(adapter)):
        saved = recorded
    elif adapter is not None and "quant" not in flags:
        notice(f"{adapter} has no {PLAN_FILE}, so the base is not quantized; --quant changes that")
    return read_plan(None, saved | flags)


def _recorded_quantization(adapter: Path) -> dict[str, Any]:
    from lorapass.adapter_files import read_header

    return read_header(adapter)[1]
