"""`lorapass generate`."""

from pathlib import Path
from typing import Any

import click

import lorapass
from lorapass.cli.plan_flags import with_plan_flags
from lorapass.cli.reserved import reserved_option
from lorapass.cli.terminal import say, write_result
from lorapass.data.encoding import LONE_SURROGATE
from lorapass.errors import AdapterError, DataError, RunError
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.plan_file import read_plan
from lorapass.training.run_folder import PLAN_FILE

# The settings that outlive training. The adapter's own config gives its shape.
_BASE_SETTINGS = ("quant", "double_quant", "block_size", "precision", "seed")
_TEMPERATURES = (0.01, 100)


@click.command()
@click.argument("prompt")
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option(
    "--adapter",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A run's folder, or any PEFT adapter. Without it, the base model answers.",
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="The longest answer.",
)
@click.option("--temperature", default=0.0, show_default=True, help="0 is greedy; above, samples.")
@reserved_option("--device")
@with_plan_flags(*_BASE_SETTINGS, show_defaults=False)
def generate(
    prompt: str,
    model: str,
    adapter: Path | None,
    max_new_tokens: int,
    temperature: float,
    plan_flags: dict[str, Any],
) -> None:
    """Stream an answer to PROMPT.

    The base is quantized as the adapter's plan.toml says, and otherwise not at all. Flags win.
    """
    _check_input(prompt, temperature)
    plan = _plan(adapter, plan_flags)

    import torch

    from lorapass.generation import Request, answer
    from lorapass.pretrained import open_pretrained
    from lorapass.transforming import describe

    pretrained = open_pretrained(model)
    request = Request.of(prompt, pretrained.tokenizer(), pretrained.config, max_new_tokens)
    loaded = lorapass.load(model, plan)
    if adapter is not None:
        lorapass.load_adapter(loaded, adapter)
    say(describe(loaded))
    torch.manual_seed(plan.seed)
    answer(loaded, request, temperature, on_text=write_result)


def _check_input(prompt: str, temperature: float) -> None:
    if not prompt.strip():
        raise DataError("PROMPT is empty")
    if LONE_SURROGATE.search(prompt):
        raise DataError("PROMPT is not valid UTF-8")
    lowest, highest = _TEMPERATURES
    if temperature != 0 and not lowest <= temperature <= highest:
        raise RunError(
            f"--temperature {temperature} is invalid: it must be 0, or from {lowest} to {highest}"
        )


def _plan(adapter: Path | None, flags: dict[str, Any]) -> Plan:
    if adapter is not None and not adapter.is_dir():
        raise AdapterError(f"--adapter {adapter} is not a folder")
    saved: dict[str, Any] = {"quant": "none"}
    has_plan = adapter is not None and (adapter / PLAN_FILE).exists()
    if adapter is not None and has_plan:
        trained = read_plan(adapter / PLAN_FILE)
        saved = {name: getattr(trained, name) for name in _BASE_SETTINGS}
    base = read_plan(None, saved | flags)
    if adapter is None:
        return base

    from lorapass.adapters import plan_for_adapter

    plan = plan_for_adapter(adapter, base)
    if not has_plan and "quant" not in flags:
        notice(f"{adapter} has no {PLAN_FILE}, so the base is not quantized; --quant changes that")
    return plan
