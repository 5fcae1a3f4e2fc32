"""One flag for each field of `Plan`."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lorapass.config.plan import ALL_LINEAR, Plan
from lorapass.config.plan_file import read_plan
from lorapass.data.options import flag_of

Command = Callable[..., None]

_FIELDS = {field.name: field for field in dataclasses.fields(Plan)}
_NAMES_WITH_COMMAS = re.compile(r"[\w.,\s-]*")


def with_plan(command: Command) -> Command:
    """Give a command `--plan` and every plan flag. It receives them as one `plan`."""

    @functools.wraps(command)
    def run(plan_file: Path | None, plan_flags: dict[str, Any], **others: Any) -> None:
        command(plan=read_plan(plan_file, plan_flags), **others)

    return with_plan_sources(run)


def with_plan_sources(command: Command) -> Command:
    """Give a command `--plan` and every plan flag, received as `plan_file` and `plan_flags`."""
    return click.option(
        "--plan",
        "plan_file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A TOML file with any of the plan's settings, or a PEFT adapter's folder, for its "
        "settings alone. Flags win.",
    )(with_plan_flags(*_FIELDS)(command))


def with_plan_flags(*names: str, of_adapter: bool = False) -> Callable[[Command], Command]:
    """Give a command some plan flags. It receives those that the user gave as `plan_flags`.

    `of_adapter` is for a command that uses an adapter, and takes its defaults from that.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in values.items() if value is not None}
            command(plan_flags=given, **arguments)

        for name in reversed(names):
            _option(_FIELDS[name], _help(_FIELDS[name], of_adapter))(run)
        return run

    return decorate


def parse_targets(text: str) -> str | tuple[str, ...]:
    """Names with commas, or else a regex. `q_proj` and `attn.q_proj` are names."""
    if text == ALL_LINEAR or not _NAMES_WITH_COMMAS.fullmatch(text):
        return text
    return _parse_names(text)


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _parse_pattern(text: str) -> dict[str, float]:
    pairs = (pair.rpartition("=") for pair in text.split(","))
    return {name: int(number) if number.isdecimal() else float(number) for name, _, number in pairs}


def _help(field: "dataclasses.Field[Any]", of_adapter: bool) -> str:
    text: str = field.metadata["help"]
    if of_adapter:
        text = "Seeds sampling, and any split of the rows." if field.name == "seed" else text
        return f"{text}  [default: as in training]"
    return text if field.default in ((), {}) else f"{text}  [default: {str(field.default).lower()}]"


def _option(field: "dataclasses.Field[Any]", help: str) -> Any:
    flag = flag_of(field.name)
    # No click default, so that the plan file can be told from a flag; `Plan` checks the values.
    settings: dict[str, Any] = {"default": None, "help": help}
    if field.type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", **settings)
    if field.type in (int, float, str):
        choices = "|".join(map(str, field.metadata["choices"]))
        return click.option(
            flag, type=field.type, metavar=f"[{choices}]" if choices else None, **settings
        )
    if field.name.endswith("_pattern"):
        return click.option(flag, type=_parse_pattern, metavar="NAME=NUMBER,...", **settings)
    parse = parse_targets if field.name in ("targets", "exclude") else _parse_names
    return click.option(flag, type=parse, metavar="NAME,...", **settings)
