"""Commands and flags whose names are taken, but which this version does not have."""

from typing import Any

import click

from lorapass.errors import LorapassError


def reserved_option(flag: str) -> Any:
    """A hidden flag that is refused, with or without a value."""

    def refuse(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
        if value is not None:
            raise _not_implemented(flag)

    return click.option(
        flag,
        is_flag=False,
        flag_value="",
        hidden=True,
        is_eager=True,
        expose_value=False,
        callback=refuse,
    )


def _reserved_command(name: str) -> click.Command:
    def refuse() -> None:
        raise _not_implemented(f"the command {name!r}")

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, anything, refuse, hidden=True, add_help_option=False)


def _not_implemented(what: str) -> LorapassError:
    return LorapassError(f"{what} is not implemented in this version of lorapass")


COMMANDS = tuple(_reserved_command(name) for name in ("plan",))
