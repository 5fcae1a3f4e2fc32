"""`lorapass generate`: answer a prompt, with or without an adapter."""

from pathlib import Path
from typing import Any

import click

from lorapass.cli.base_plan import BASE_SETTINGS, base_plan, with_other_base_flag
from lorapass.cli.flags.device import FLAG, with_device
from lorapass.cli.flags.plan import with_plan_flags
from lorapass.cli.terminal import say, write_result
from lorapass.data.values import LONE_SURROGATE
from lorapass.errors import DataError, RunError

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
@click.option(
    "--thinking/--no-thinking",
    default=None,
    help="The chat template's `enable_thinking`.  [default: the template's]",
)
@with_other_base_flag
@with_device
@with_plan_flags(*BASE_SETTINGS, show_defaults=False)
def generate(
    prompt: str,
    model: str,
    adapter: Path | None,
    max_new_tokens: int,
    temperature: float,
    thinking: bool | None,
    allow_other_base: bool,
    device: str,
    plan_flags: dict[str, Any],
) -> None:
    """Stream an answer to PROMPT.

    The base is quantized as it was in training, if that is known. Flags win.
    """
    _check_input(prompt, temperature)
    plan = base_plan(adapter, plan_flags)

    import torch

    from lorapass.distributed.devices import choose_device

    chosen = choose_device(device, flag=FLAG)

    from lorapass.adapters.state import load_stored
    from lorapass.adapters.stored import StoredAdapter
    from lorapass.api.generate import Request, answer
    from lorapass.api.load import PretrainedSource, tokenizer_of
    from lorapass.execution.describe import describe

    stored = None if adapter is None else StoredAdapter.read(adapter, allow_other_base)
    checkpoint = PretrainedSource(model, chosen)
    tokenizer = tokenizer_of(checkpoint.pretrained, adapter)
    decisions = checkpoint.prepare_for(stored, plan) if stored else checkpoint.prepare(plan, None)
    loaded = checkpoint.model
    request = Request.of(prompt, tokenizer, loaded.config, max_new_tokens, thinking)
    checkpoint.compile(decisions)
    if stored is not None:
        load_stored(loaded, stored)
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
