"""`lorapass train`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from lorapass.cli.data_flags import with_data_options
from lorapass.cli.device_flag import FLAG, with_device
from lorapass.cli.plan_flags import with_plan
from lorapass.cli.relaunch import RemembersArguments, relaunch
from lorapass.cli.terminal import exit_status_of_signal
from lorapass.data.limits import DEFAULT_MAX_LENGTH
from lorapass.plan import Plan
from lorapass.training.schedule import DECAYS
from lorapass.training.settings import TrainingSettings

_PATH = click.Path(path_type=Path, readable=False)
_MAX_TIMEOUT = 10**6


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


@click.command(cls=RemembersArguments)
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option("--data", required=True, type=_PATH, metavar="FILE", help="The rows to train on.")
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
    f"Tokens kept of each row.  [default: {DEFAULT_MAX_LENGTH}, or more if most rows need it]",
)
@_setting("--lr", float, "Peak learning rate of AdamW.")
@_setting("--loraplus-ratio", float, "LoRA+: each B learns so many times faster.")
@_setting("--lr-schedule", str, "Decay after the warm-up.", f"[{'|'.join(DECAYS)}]")
@_setting("--warmup", float, "Steps of warm-up or, below 1, a fraction of the run.")
@_setting("--weight-decay", float, "Weight decay of AdamW.")
@_setting("--max-grad-norm", float, "Clip gradients to this norm; 0 does not clip.")
@_setting("--eval-data", _PATH, "Rows to measure the loss on, after the last step.", "FILE")
@_setting("--eval-every", int, "Also evaluate after every so many steps.")
@_setting("--save-every", int, "Write a checkpoint after every so many steps, and the last.")
@_setting("--keep-checkpoints", int, "How many of the newest checkpoints stay.")
@click.option("--resume", is_flag=True, help="Continue from DIR's newest checkpoint, if any.")
@click.option("--retune", is_flag=True, help="With --resume, accept other optimizer settings.")
@click.option("--tensorboard", is_flag=True, help="Also log the metrics to DIR/tensorboard.")
@click.option(
    "--timeout",
    type=click.IntRange(1, _MAX_TIMEOUT),
    metavar="SECONDS",
    help="How long a rank waits for another before it takes it to hang.",
)
@with_device
@with_data_options
@with_plan
def train(plan: Plan, out: Path, timeout: int | None, **flags: Any) -> None:
    """Train an adapter. Ctrl-C and SIGTERM stop and save it.

    A plan with several ranks starts them on this host, or joins those of torchrun.
    """
    settings = TrainingSettings(**flags)
    if timeout is not None:
        os.environ["LORAPASS_TIMEOUT"] = str(timeout)

    from lorapass.cli.rank_process import acting_as_a_rank
    from lorapass.training.ranks import is_launched

    if is_launched():
        with acting_as_a_rank():
            status = _train_here(settings, plan, out)
    elif plan.world_size > 1:
        status = _launch_ranks(settings, plan, out)
    else:
        status = _train_here(settings, plan, out)
    raise click.exceptions.Exit(status)


def _train_here(settings: TrainingSettings, plan: Plan, out: Path) -> int:
    from lorapass.cli.progress import showing_progress
    from lorapass.training import run
    from lorapass.training.ranks import is_first_rank

    with showing_progress(out) if is_first_rank() else contextlib.nullcontext() as observer:
        outcome = run.train(settings, plan, out, observer)
    return exit_status_of_signal(outcome.signal) if outcome.signal else 0


def _launch_ranks(settings: TrainingSettings, plan: Plan, out: Path) -> int:
    from lorapass.training.run import check_before_launch

    check_before_launch(settings, out, plan.world_size)

    from lorapass.devices import checked_device

    checked_device(settings.device, plan.world_size, FLAG)
    return relaunch(plan)
