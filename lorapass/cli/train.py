"""`lorapass train`."""

from pathlib import Path
from typing import Any

import click

from lorapass.cli.plan_flags import with_plan
from lorapass.cli.reserved import reserved_option
from lorapass.cli.terminal import EXIT_INTERRUPTED, say, write_result
from lorapass.data.limits import DEFAULT_MAX_LENGTH
from lorapass.plan import Plan
from lorapass.training.schedule import DECAYS
from lorapass.training.settings import TrainingSettings

_PATH = click.Path(path_type=Path, readable=False)


def _setting(flag: str, kind: Any, help: str, metavar: str | None = None) -> Any:
    default = getattr(TrainingSettings, flag[2:].replace("-", "_"))
    return click.option(
        flag, type=kind, default=default, show_default=True, help=help, metavar=metavar
    )


def _named_folder(ctx: click.Context, parameter: click.Parameter, text: str) -> Path:
    # An unset shell variable would otherwise mean the current folder.
    if not text:
        raise click.BadParameter("it is empty")
    return Path(text)


@click.command()
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option("--data", required=True, type=_PATH, metavar="FILE", help="Rows, as JSON Lines.")
@click.option(
    "--out",
    required=True,
    callback=_named_folder,
    metavar="DIR",
    help="Gets the adapter, the plan and the metrics.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier run in DIR.")
@_setting("--steps", int, "Optimizer steps.  [default: one epoch]")
@_setting("--epochs", float, "Passes over the data. With --steps, the shorter ends the run.")
@_setting("--batch-size", int, "Rows in each optimizer step.")
@_setting(
    "--max-length",
    int,
    f"Tokens kept of each row.  [default: {DEFAULT_MAX_LENGTH}, or the model's limit if lower]",
)
@_setting("--lr", float, "Peak learning rate of AdamW.")
@_setting("--lr-schedule", str, "Decay after the warm-up.", f"[{'|'.join(DECAYS)}]")
@_setting("--warmup", float, "Steps of warm-up or, below 1, a fraction of the run.")
@_setting("--weight-decay", float, "Weight decay of AdamW.")
@_setting("--max-grad-norm", float, "Clip gradients to this norm; 0 does not clip.")
@_setting("--eval-data", _PATH, "Rows to measure the loss on, after the last step.", "FILE")
@_setting("--eval-every", int, "Also evaluate after every so many steps.")
@reserved_option("--save-every")
@reserved_option("--resume")
@reserved_option("--device")
@with_plan
def train(plan: Plan, out: Path, overwrite: bool, **flags: Any) -> None:
    """Train an adapter. Ctrl-C stops and saves it."""
    settings = TrainingSettings(**flags)

    from lorapass.cli.progress import showing_progress
    from lorapass.training import run

    with showing_progress() as observer:
        outcome = run.train(settings, plan, out, overwrite, observer)
    metrics = outcome.last_metrics
    if metrics is None:
        say("Interrupted before the first step ended: nothing was saved.")
        raise click.exceptions.Exit(EXIT_INTERRUPTED)
    result = (
        f"Saved the adapter to {out} after step {metrics['step']} of {outcome.planned_steps}: "
        f"loss {metrics['loss']:.4f}"
    )
    if "eval_loss" in metrics:
        result += f", evaluation loss {metrics['eval_loss']:.4f}"
    if outcome.interrupted:
        say(f"Interrupted. {result}")
        raise click.exceptions.Exit(EXIT_INTERRUPTED)
    write_result(result + "\n")
