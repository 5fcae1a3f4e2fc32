"""Verify a tiny model of every causal-LM family: `python -m tests.families.sweep --help`."""

import json
import logging
from pathlib import Path

import click
import torch
import transformers

from tests.families.configs import FAMILIES
from tests.families.measuring import LAYOUTS, measure_within_limits, plan_of
from tests.families.results import SHAPES, append_result, read_results, shortfall
from tests.support.ranks import preload, run_ranks

# A process that hangs uses no CPU, and one on a busy machine waits for it.
_WALL_SECONDS_PER_CPU_SECOND = 10


@click.command()
@click.argument("results_file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("families", nargs=-1, type=click.Choice(FAMILIES), metavar="[FAMILY]...")
@click.option("--layout", "layouts", multiple=True, type=click.Choice([*LAYOUTS, SHAPES]))
@click.option("--again", type=click.Choice(["failures", "all"]), help="Repeat what has a result.")
@click.option("--cpu-seconds", default=240, show_default=True, help="The limit for each rank.")
def main(results_file, families, layouts, again, cpu_seconds):
    """Run what RESULTS_FILE lacks, and append to it. Only dense families run under tp and pp."""
    preload("tests.families.warm")
    for layout in layouts or [*LAYOUTS, SHAPES]:
        for family in families or FAMILIES:
            results = read_results(results_file)
            alone, earlier = results.get((family, "one"), {}), results.get((family, layout))
            if layout not in ("one", SHAPES) and not alone.get("dense", not alone):
                continue
            if earlier and again != "all" and not (again and shortfall(earlier)):
                continue
            result = run(family, layout, cpu_seconds)
            append_result(results_file, result)
            seconds = result.get("cpu_seconds", "?")
            click.echo(f"{family} {layout} ({seconds} s): {shortfall(result) or 'counts'}")


def run(family, layout, cpu_seconds):
    try:
        results = run_ranks(
            plan_of(layout).world_size, measure_within_limits, family, layout, cpu_seconds,
            seconds=cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND,
        )  # fmt: skip
        result = results[0]
    except AssertionError as failure:
        reason, _, reported = str(failure).strip().splitlines()[-1].partition("RankError: ")
        result = json.loads(reported) if reported else {"outcome": "error", "reason": reason}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return {"family": family, "layout": layout, **versions, **result}


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    main()
