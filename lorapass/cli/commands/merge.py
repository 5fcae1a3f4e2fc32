"""`lorapass merge`: write a checkpoint with the adapter merged in."""

from pathlib import Path
from typing import Any

import click

from lorapass.adapters.folders import run_of
from lorapass.cli.flags.device import FLAG, with_device
from lorapass.cli.flags.plan import with_plan_flags
from lorapass.cli.terminal import write_result
from lorapass.cli.using.base_plan import base_plan, with_other_base_flag
from lorapass.cli.using.flags import with_base_model_flags
from lorapass.cli.using.recorded import image_settings
from lorapass.notices import notice
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.training.system_prompt import SYSTEM_PROMPT_FILE

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FOLDER = click.Path(path_type=Path)


@click.command()
@with_base_model_flags
@click.option("--adapter", required=True, type=_FOLDER, metavar="DIR", help="A PEFT adapter.")
@click.option("--out", required=True, type=_FOLDER, metavar="DIR", help="A new or empty folder.")
@click.option(
    "--original/--no-original",
    default=None,
    help="Merge into the weights before quantization (the default), or into the dequantized base.",
)
@with_other_base_flag
@click.option(
    "--dtype",
    type=click.Choice(list(_DTYPES)),
    default="fp32",
    show_default=True,
    help="Half precision can round a small adapter away.",
)
@with_device
@with_plan_flags(*QUANTIZATION, of_adapter=True)
def merge(
    model: str,
    adapter: Path,
    out: Path,
    original: bool | None,
    allow_other_base: bool,
    dtype: str,
    device: str,
    plan_flags: dict[str, Any],
) -> None:
    """Add an adapter to its base. A quantization flag implies --no-original."""
    if original and plan_flags:
        raise click.UsageError("--original leaves nothing for the quantization flags to set.")
    is_dequantized = original is False or bool(plan_flags)
    plan = base_plan(adapter, plan_flags if is_dequantized else {"quant": "none"})

    import torch

    from lorapass.distributed.devices import choose_device

    chosen = choose_device(device, flag=FLAG)

    from lorapass.export.merged_checkpoint import merge_checkpoint

    merge_checkpoint(
        model,
        adapter,
        out,
        plan,
        getattr(torch, _DTYPES[dtype]),
        chosen,
        allow_other_base,
        image_settings(None, adapter),
    )
    if (prompt_file := run_of(adapter) / SYSTEM_PROMPT_FILE).is_file():
        notice(f"give the merged model the system prompt of training: {prompt_file}")
    write_result(f"Wrote the merged model to {out}\n")
