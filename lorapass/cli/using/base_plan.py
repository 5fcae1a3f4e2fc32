"""The plan that an adapter was trained under, for the commands that use one."""

from pathlib import Path
from typing import Any

import click

from lorapass.adapters.folders import run_of
from lorapass.config.plan import Plan
from lorapass.config.plan_file import read_plan
from lorapass.notices import notice
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.training.run_folder import PLAN_FILE

# The settings that outlive training. The adapter's own config gives its shape.
BASE_SETTINGS = (*QUANTIZATION, "precision", "seed")

with_other_base_flag = click.option(
    "--allow-other-base",
    is_flag=True,
    help="Use the adapter although it was trained on other weights.",
)


def base_plan(adapter: Path | None, flags: dict[str, Any]) -> Plan:
    """The plan for the adapter's base: as it was trained, with `flags` on top."""
    saved: dict[str, Any] = {"quant": "none"}
    if adapter is not None:
        from lorapass.peft_format.files import read_header

        recorded, plan_file = read_header(adapter)[1].plan_settings, run_of(adapter) / PLAN_FILE
        if plan_file.exists():
            trained = read_plan(plan_file)
            saved = {name: getattr(trained, name) for name in BASE_SETTINGS}
        elif not recorded and "quant" not in flags:
            notice(
                f"{adapter} has no {PLAN_FILE}, so the base is not quantized; --quant changes that"
            )
        # The plan file may be another run's, or edited. The record is part of the adapter.
        saved |= recorded
    return read_plan(None, saved | flags)
