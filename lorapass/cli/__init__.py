"""The `lorapass` command. Nothing here imports torch until a command's flags are accepted."""

from typing import Any

import click

from lorapass.cli.commands.chat import chat
from lorapass.cli.commands.evaluate import evaluate
from lorapass.cli.commands.export import export
from lorapass.cli.commands.generate import generate
from lorapass.cli.commands.inspect import inspect
from lorapass.cli.commands.merge import merge
from lorapass.cli.commands.plan import plan
from lorapass.cli.commands.preview import preview
from lorapass.cli.commands.train import train
from lorapass.cli.commands.verify import verify
from lorapass.cli.foreign_text import escaping_foreign_text
from lorapass.cli.help import HelpfulContext
from lorapass.cli.memory_errors import reporting_memory_errors
from lorapass.cli.terminal import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    say,
    showing_notices,
    write_as_on_unix,
)
from lorapass.errors import LorapassError
from lorapass.notices import own_notices
from lorapass.runtime.host.quota import choose_wait_policy
from lorapass.utils.text import printable
from lorapass.version import version


class _Commands(click.Group):
    """Gives every command the same layout of its help, and the same way to fail."""

    context_class = HelpfulContext

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would expand `$$`, `%NAME%`, `~` and `*`, in a prompt too.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        cmd.context_class = HelpfulContext
        super().add_command(cmd, name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with (
                own_notices(),
                showing_notices(),
                escaping_foreign_text(),
                reporting_memory_errors(),
            ):
                return super().invoke(ctx)
        except LorapassError as error:
            say(f"Error: {error}")
            ctx.exit(EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            say("\nInterrupted.")
            ctx.exit(EXIT_INTERRUPTED)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message()), error.ctx) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(version())
def main() -> None:
    """LoRA fine-tuning as a compiler."""
    write_as_on_unix()
    choose_wait_policy()


for _command in (train, generate, chat, evaluate, inspect, merge, export, preview, plan, verify):
    main.add_command(_command)
