"""`lorapass plan`: print the quickest plan that fits."""

import dataclasses
from typing import Any

import click

import lorapass
from lorapass.cli.flags.costs import with_cost_flags
from lorapass.cli.flags.plan import with_plan
from lorapass.cli.flags.revision import with_revision
from lorapass.cli.terminal import write_result
from lorapass.config.plan import MAX_COUNT, Plan


@click.command()
@click.argument("model")
@click.option(
    "--ranks",
    type=click.IntRange(1, MAX_COUNT),
    default=1,
    show_default=True,
    metavar="N",
    help="Processes or GPUs to use.",
)
@with_revision
@with_plan
@with_cost_flags
def plan(model: str, ranks: int, costs: dict[str, Any], plan: Plan) -> None:
    """Print the quickest plan for MODEL that fits, as a file for --plan.

    It chooses tp, sp, pp, dp, micro-batches, schedule and recompute, but for those given as flags.
    Without --memory, a rank has the GPU's, or its share of what is free here.
    """
    given = click.get_current_context().params
    fixed = [field.name for field in dataclasses.fields(Plan) if given[field.name] is not None]
    write_result(str(lorapass.find_plan(model, plan, ranks=ranks, fixed=fixed, **costs)))
