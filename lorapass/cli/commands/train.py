"""`lorapass train`: fine-tune a model on a data file."""

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from lorapass.cli.flags.data import with_data_options
from lorapass.cli.flags.device import FLAG, with_device
from lorapass.cli.flags.image_settings import image_settings_option
from lorapass.cli.flags.plan import with_plan_sources
from lorapass.cli.flags.revision import revision_option
from lorapass.cli.job_config import (
    TakesJobFile,
    flags_for_ranks,
    job_fingerprints,
    job_plan,
    note_fingerprints,
)
from lorapass.cli.relaunch import relaunch
from lorapass.cli.terminal import exit_status_of_signal
from lorapass.cli.using.base_plan import with_other_base_flag
from lorapass.cli.using.recorded import base_model, check_folder, image_settings
from lorapass.config.plan import Plan
from lorapass.config.plan_file import read_plan
from lorapass.conventions import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from lorapass.notices import notice
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.training.objective_settings import (
    DEFAULT_NEW_TOKENS,
    FEEDBACK_LR,
    IMITATION_LR,
    OBJECTIVES,
)
from lorapass.training.schedule import DECAYS
from lorapass.training.settings import CHECKPOINT_MINUTES, TRACKERS, TrainingSettings

_PATH = click.Path(path_type=Path, readable=False)
_MAX_TIMEOUT = 10**6


def _setting(flag: str, kind: Any, help: str, metavar: str | None = None) -> Any:
    default = getattr(TrainingSettings, flag[2:].replace("-", "_"))
    return click.option(
        flag, type=kind, default=default, show_default=True, help=help, metavar=metavar
    )


def _named_folder(ctx: click.Context, parameter: click.Parameter, text: str | None) -> Path | None:
    # An unset shell variable would otherwise mean the current folder.
    if text == "":
        raise click.BadParameter("it is empty")
    return None if text is None else Path(text)


def _one_or_several(
    ctx: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]
) -> Path | tuple[Path, ...] | None:
    return paths[0] if len(paths) == 1 else paths or None


def _names(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> tuple[str, ...]:
    names = ",".join(texts).lower().replace(",", " ").split()
    return tuple(name for name in names if name != "none")


@click.command(cls=TakesJobFile)
@click.option(
    "--config",
    expose_value=False,
    metavar="FILE",
    help="A TOML file whose keys are these flags, with underscores. Flags win.",
)
@click.option(
    "--model",
    metavar="NAME",
    help="A Hugging Face name, a folder or a GGUF file.  [default: the base of --adapter]",
)
@revision_option("that of the checkpoint or of --adapter, or else main")
@click.option(
    "--data",
    required=True,
    multiple=True,
    type=_PATH,
    callback=_one_or_several,
    metavar="FILE",
    help="The rows to train on. Repeat it to train on several.",
)
@click.option(
    "--out",
    required=True,
    callback=_named_folder,
    metavar="DIR",
    help="Gets the adapter, the plan and the metrics.",
)
@click.option(
    "--adapter",
    callback=_named_folder,
    metavar="DIR",
    help="Start from this adapter's values and settings.",
)
@with_other_base_flag
@click.option("--overwrite", is_flag=True, help="Replace an earlier run in --out.")
@click.option(
    "--objective",
    metavar=f"[{'|'.join(OBJECTIVES)}]",
    help="What to learn from: answers, pairs (dpo, orpo), labelled answers (kto) or rewards "
    "(grpo).  [default: by the data]",
)
@_setting("--beta", float, "As in TRL.  [default: 0.1, and 0 for grpo]")
@_setting("--desirable-weight", float, "kto: the weight of desirable answers.  [default: 1]")
@_setting("--undesirable-weight", float, "kto: the weight of undesirable answers.  [default: 1]")
@click.option(
    "--reward",
    multiple=True,
    callback=lambda ctx, parameter, flags: flags or None,
    metavar="FILE.py:FUNCTION",
    help="grpo: a reward function, called as TRL calls it. Repeat it for a sum.",
)
@_setting("--generations", int, "grpo: answers sampled for each prompt.  [default: 8]")
@_setting("--temperature", float, "grpo: the temperature of sampling.  [default: 1]")
@_setting(
    "--max-new-tokens",
    int,
    f"The longest answer of grpo and of --sample-prompts.  [default: {DEFAULT_NEW_TOKENS}]",
)
@_setting("--steps", int, "Optimizer steps.  [default: one epoch]")
@_setting("--epochs", float, "Passes over the data. With --steps, the shorter ends the run.")
@_setting("--batch-size", int, "Rows, pairs or prompts in each optimizer step.")
@_setting("--max-length", int, "Cut each row to so many tokens.  [default: rows stay whole]")
@image_settings_option("those of --adapter, or else the model's")
@_setting(
    "--lr",
    float,
    f"Peak learning rate of AdamW.  [default: {IMITATION_LR:g} for sft, else {FEEDBACK_LR:g}]",
)
@_setting("--loraplus-ratio", float, "LoRA+: each B learns so many times faster.")
@_setting("--lr-schedule", str, "Decay after the warm-up.", f"[{'|'.join(DECAYS)}]")
@_setting("--warmup", float, "Steps of warm-up or, below 1, a fraction of the run.")
@_setting("--weight-decay", float, "Weight decay of AdamW.")
@_setting("--max-grad-norm", float, "Clip gradients to this norm; 0 does not clip.")
@_setting("--eval-data", _PATH, "Rows to measure the loss on, after the last step.", "FILE")
@_setting("--eval-fraction", float, "Hold out this share of --data to evaluate on, by --seed.")
@_setting(
    "--eval-every",
    int,
    "Also evaluate after every so many steps.  [default: with --keep-best or --patience, a tenth "
    "of the run, and at most an epoch]",
)
@click.option(
    "--keep-best/--no-keep-best",
    help="Save the adapter with the lowest eval_loss, or for grpo the highest eval_reward.",
)
@_setting("--patience", int, "Stop after so many evaluations without a better one.")
@_setting("--sample-prompts", _PATH, "Answer these at each evaluation, in samples.jsonl.", "FILE")
@_setting(
    "--save-every",
    int,
    "Write a checkpoint after every so many steps, and the last.  "
    f"[default: every {CHECKPOINT_MINUTES} minutes]",
)
@_setting("--keep-checkpoints", int, "How many of the newest checkpoints stay.")
@click.option(
    "--resume", is_flag=True, help="Continue from the newest checkpoint in --out, if any."
)
@click.option("--retune", is_flag=True, help="With --resume, accept other optimizer settings.")
@click.option(
    "--log-to",
    multiple=True,
    callback=_names,
    metavar="NAME,...",
    help=f"Also log the metrics to any of {', '.join(TRACKERS)}; or to none.",
)
@click.option("--tensorboard", is_flag=True, help="The same as --log-to tensorboard.")
@click.option(
    "--timeout",
    type=click.IntRange(1, _MAX_TIMEOUT),
    metavar="SECONDS",
    help="How long a rank waits for another before it takes it to hang.  "
    "[default: LORAPASS_TIMEOUT, or 1800]",
)
# What a run's own job file says of its inputs.
@click.option(
    "--fingerprint", multiple=True, hidden=True, expose_value=False, callback=note_fingerprints
)
# For the ranks, whose plan file names every setting.
@click.option("--default-quant", is_flag=True, hidden=True)
@with_device
@with_data_options
@with_plan_sources
def train(
    plan_file: Path | None,
    plan_flags: dict[str, Any],
    out: Path,
    timeout: int | None,
    default_quant: bool,
    **flags: Any,
) -> None:
    """Train an adapter. Ctrl-C, a hangup and SIGTERM stop and save it.

    A plan with several ranks starts them on this host, or joins those of torchrun.
    """
    check_folder(flags["adapter"])
    if flags["model"] is None:
        flags["model"] = base_model(None, flags["revision"], flags["adapter"])
    flags["image_settings"] = image_settings(flags["image_settings"], flags["adapter"])
    settings = TrainingSettings(**flags)
    plan = _plan_of(settings, plan_file, plan_flags)
    is_named = not {*plan_flags, *job_plan().settings}.isdisjoint(QUANTIZATION)
    is_quant_chosen = bool(is_named or plan_file or settings.adapter) and not default_quant
    if timeout is not None:
        os.environ["LORAPASS_TIMEOUT"] = str(timeout)

    from lorapass.cli.rank_process import acting_as_a_rank
    from lorapass.distributed.launch_env import is_launched

    if is_launched():
        with acting_as_a_rank():
            status = _train_here(settings, plan, out, is_quant_chosen)
    elif plan.world_size > 1:
        status = _launch_ranks(settings, plan, out, is_quant_chosen)
    else:
        status = _train_here(settings, plan, out, is_quant_chosen)
    raise click.exceptions.Exit(status)


def _plan_of(settings: TrainingSettings, file: Path | None, flags: dict[str, Any]) -> Plan:
    from lorapass.distributed.launch_env import is_first_rank

    job = job_plan()
    flags = flags if job.yields_to_plan_file else {**job.settings, **flags}
    if settings.adapter is not None:
        from lorapass.training.starting_adapter import plan_from_adapter

        return plan_from_adapter(settings.adapter, file, flags, job.settings)
    plan = read_plan(file, flags, job.settings)
    if file is not None and is_first_rank():
        folder = file.parent if file.name == ADAPTER_CONFIG_FILE else file
        if (folder / ADAPTER_WEIGHTS_FILE).is_file():
            notice(
                f"--plan {file} gives only that adapter's settings, and none of its values. To "
                f"train it further, pass --adapter {folder}"
            )
    return plan


def _train_here(settings: TrainingSettings, plan: Plan, out: Path, is_quant_chosen: bool) -> int:
    from lorapass.cli.progress import showing_progress
    from lorapass.distributed.launch_env import is_first_rank
    from lorapass.training import run

    with showing_progress(out) if is_first_rank() else contextlib.nullcontext() as observer:
        outcome = run.train(settings, plan, out, observer, is_quant_chosen, job_fingerprints())
    return exit_status_of_signal(outcome.signal) if outcome.signal else 0


def _launch_ranks(settings: TrainingSettings, plan: Plan, out: Path, is_quant_chosen: bool) -> int:
    from lorapass.training.base_revision import base_at_revision
    from lorapass.training.inputs import rows_have_images
    from lorapass.training.run import check_before_launch

    settings = check_before_launch(settings, plan, out)

    from lorapass.distributed.devices import checked_device

    checked_device(settings.device, plan.world_size, FLAG)
    flags = [f"--model={settings.model}", f"--objective={settings.objective}"]
    flags += flags_for_ranks(plan) + ([] if is_quant_chosen else ["--default-quant"])
    images = plan.pp == 1 and rows_have_images(settings)  # The ranks refuse them in a pipeline.
    return relaunch(base_at_revision(settings), plan, *flags, images=images)
