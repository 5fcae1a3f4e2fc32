"""The flags that name a model with its adapter, and those that say how it answers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorapass.chat.conversations import SystemPrompt
from lorapass.cli.flags.counts import COUNT
from lorapass.cli.flags.device import with_device
from lorapass.cli.flags.image_settings import image_settings_option
from lorapass.cli.flags.plan import Command, with_plan_flags
from lorapass.cli.flags.revision import revision_option
from lorapass.cli.using import recorded
from lorapass.cli.using.base_plan import BASE_SETTINGS, base_plan, with_other_base_flag
from lorapass.errors import RunError
from lorapass.training.objective_settings import DEFAULT_NEW_TOKENS, TEMPERATURES

if TYPE_CHECKING:
    from lorapass.api.generate import Answerer
    from lorapass.cli.using.loading import OpenedModel


@dataclass(frozen=True)
class ModelFlags:
    """Which model is to be used, and with which system prompt."""

    model: str
    adapter: Path | None
    system: SystemPrompt | None
    allow_other_base: bool
    device: str
    plan_flags: dict[str, Any]
    image_settings: str | None = None

    def open(self, images: bool = False) -> "OpenedModel":
        plan = base_plan(self.adapter, self.plan_flags)

        from lorapass.cli.using.loading import OpenedModel

        return OpenedModel(
            self.model,
            self.adapter,
            plan,
            self.device,
            self.allow_other_base,
            images,
            self.image_settings,
        )


@dataclass(frozen=True)
class AnswerFlags:
    """How long an answer may be, and how its tokens are picked."""

    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    thinking: bool | None

    def __post_init__(self) -> None:
        lowest, highest = TEMPERATURES
        if self.temperature and not lowest <= self.temperature <= highest:
            raise RunError(
                f"--temperature {self.temperature} is invalid: it must be 0, or from {lowest} to "
                f"{highest}"
            )
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise RunError(f"--top-p {self.top_p} is invalid: it must be above 0 and at most 1")

    def answerer(
        self, opened: "OpenedModel", system: SystemPrompt | None, day: str | None = None
    ) -> "Answerer":
        from lorapass.api.generate import Answerer, Sampling

        # Whoever narrows the choice of tokens means to sample.
        implied = float(self.top_p is not None or self.top_k is not None)
        temperature = implied if self.temperature is None else self.temperature
        sampling = Sampling(temperature, self.top_p or 1.0, self.top_k or 0)
        return Answerer(
            *(opened.model, opened.tokenizer, self.max_new_tokens, sampling),
            system=system,
            thinking=self.thinking,
            day=day,
        )


def with_base_model_flags(command: Command) -> Command:
    """Give a command that has an `adapter` `--model` and `--revision`, received as one `model`."""

    @functools.wraps(command)
    def run(model: str | None, revision: str | None, adapter: Path | None, **others: Any) -> None:
        recorded.check_folder(adapter)
        command(model=recorded.base_model(model, revision, adapter), adapter=adapter, **others)

    return _decorated(
        run,
        click.option(
            "--model",
            metavar="NAME",
            help="A Hugging Face name, a folder or a GGUF file.  [default: the adapter's base]",
        ),
        revision_option("the adapter's, or else main"),
    )


def with_model_flags(command: Command) -> Command:
    """Give a command the flags of `ModelFlags`. It receives them as one `model_flags`."""

    @functools.wraps(command)
    def run(model: str, adapter: Path | None, system: str | None, **others: Any) -> None:
        rest = {name: others.pop(name) for name in ("allow_other_base", "device", "plan_flags")}
        prompt = recorded.system_prompt(system, adapter)
        rest["image_settings"] = recorded.image_settings(others.pop("image_settings"), adapter)
        command(model_flags=ModelFlags(model, adapter, prompt, **rest), **others)

    return _decorated(
        run,
        with_base_model_flags,
        click.option(
            "--adapter",
            type=click.Path(path_type=Path),
            metavar="DIR",
            help="A run's folder, one of its checkpoints, or any PEFT adapter.",
        ),
        click.option(
            "--system",
            metavar="TEXT",
            help="The system prompt; '' for none.  [default: the one that all training rows had]",
        ),
        image_settings_option("those of training"),
        with_other_base_flag,
        with_device,
        with_plan_flags(*BASE_SETTINGS, of_adapter=True),
    )


def with_answer_flags(command: Command) -> Command:
    """Give a command the flags of `AnswerFlags`. It receives them as one `answer_flags`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = AnswerFlags(**{name: arguments.pop(name) for name in AnswerFlags.__annotations__})
        command(answer_flags=flags, **arguments)

    return _decorated(
        run,
        click.option(
            "--max-new-tokens",
            type=COUNT,
            default=DEFAULT_NEW_TOKENS,
            show_default=True,
            metavar="N",
            help="The longest answer.",
        ),
        click.option(
            "--temperature",
            type=float,
            help="0 is greedy; above, samples.  [default: 0, or 1 with --top-p or --top-k]",
        ),
        click.option(
            "--top-p",
            type=float,
            metavar="P",
            help="Sample among the likeliest tokens whose probabilities add up to P.",
        ),
        click.option(
            "--top-k",
            type=click.IntRange(0, 10**9),
            metavar="K",
            help="Sample among the K likeliest tokens; 0 keeps all.",
        ),
        click.option(
            "--thinking/--no-thinking",
            default=None,
            help="The chat template's `enable_thinking`.  [default: the template's]",
        ),
    )


def _decorated(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    return functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)
