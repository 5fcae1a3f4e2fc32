"""`lorapass evaluate`: measure the loss on a data file, with and without an adapter."""

import json
import math
from pathlib import Path

import click

from lorapass.cli.flags.counts import COUNT
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.terminal import write_result
from lorapass.cli.using.base_plan import base_plan
from lorapass.cli.using.flags import ModelFlags, with_model_flags
from lorapass.cli.using.measured_rows import MeasuredRows
from lorapass.data.options import DataOptions
from lorapass.errors import RunError


@click.command()
@click.option(
    "--data",
    required=True,
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The rows to measure the loss on. Of a dataset, its held-out split.",
)
@click.option(
    "--eval-fraction",
    type=float,
    metavar="F",
    help="Measure only the rows that a run with this flag has held out of --data.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--batch-size",
    type=COUNT,
    default=4,
    show_default=True,
    metavar="N",
    help="Rows in each call.",
)
@click.option(
    "--max-length",
    type=COUNT,
    metavar="TOKENS",
    help="Cut each row to so many tokens.  [default: rows stay whole]",
)
@with_model_flags
@with_data_options
def evaluate(
    data: tuple[Path, ...],
    eval_fraction: float | None,
    as_json: bool,
    batch_size: int,
    max_length: int | None,
    model_flags: ModelFlags,
    data_options: DataOptions,
) -> None:
    """Print the loss and the perplexity on --data, beside those of the base without the adapter."""
    if eval_fraction is not None and not 0 < eval_fraction < 1:
        raise RunError(
            f"--eval-fraction {eval_fraction} is invalid: it must be above 0 and below 1"
        )
    if eval_fraction is not None and data_options.eval_split:
        raise click.UsageError("--eval-fraction and --eval-split cannot be used together.")
    seed = (
        0 if eval_fraction is None else base_plan(model_flags.adapter, model_flags.plan_flags).seed
    )
    rows = MeasuredRows(data, data_options, max_length, eval_fraction, seed)
    opened = model_flags.open(images=rows.has_images)
    evaluation = rows.evaluation(opened, model_flags.system, batch_size)

    import torch

    opened.load()
    adapted = base = evaluation.of(opened.model)
    if model_flags.adapter is not None:
        with torch.no_grad(), opened.model.disable_adapter():
            base = evaluation.of(opened.model)
    if as_json:
        figures = adapted | {f"base_{name}": value for name, value in base.items()}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        write_result(json.dumps(finite | evaluation.counts) + "\n")
        return
    for name, value in adapted.items():
        beside = f"  base_{name} {base[name]:.4f}" if model_flags.adapter else ""
        write_result(f"{name} {value:.4f}{beside}\n")
