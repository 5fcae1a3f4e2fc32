"""Run the current command again, as each rank of its plan."""

import tempfile

import click

from lorapass.config.plan import Plan
from lorapass.config.plan_file import plan_to_toml

_ARGUMENTS = "lorapass.arguments"


class RemembersArguments(click.Command):
    """Keeps the words of the command line, to give them to each rank."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = tuple(args)
        return super().parse_args(ctx, args)


def relaunch(model: str, plan: Plan, *more_flags: str, images: bool = False) -> int:
    """Start the ranks, unless the model cannot take the plan, and return their exit status."""
    from lorapass.cli.launcher import launch
    from lorapass.cli.plan_check import check_plan

    check_plan(model, plan, images)
    context = click.get_current_context()
    words = list(context.meta[_ARGUMENTS])
    end_of_flags = words.index("--") if "--" in words else len(words)
    # The user's plan file may have been a pipe, which cannot be read again.
    with tempfile.NamedTemporaryFile(prefix="lorapass-", suffix=".toml", buffering=0) as file:
        file.write(plan_to_toml(plan).encode())
        words[end_of_flags:end_of_flags] = [*more_flags, f"--plan={file.name}"]
        # -P: the installed package must win over a checkout in the current folder.
        return launch(["-P", "-m", "lorapass", str(context.command.name), *words], plan.world_size)
