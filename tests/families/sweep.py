"""Verify a tiny model of every causal-LM family: `python -m tests.families.sweep --help`."""

import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import torch
import transformers

from lorapass.runtime.host.cores import allowed_cpus
from tests.families.configs import FAMILIES
from tests.families.measuring import LAYOUTS, measure_within_limits, plan_of
from tests.families.results import SHAPES, append_result, read_results, shortfall
from tests.support.ranks import preload, run_ranks

# A process that hangs uses no CPU, and one on a busy machine waits for it.
_WALL_SECONDS_PER_CPU_SECOND = 10
_MOST_RANKS = 8  # Each may take some GiB.


@click.command()
@click.argument("results_file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("families", nargs=-1, type=click.Choice(FAMILIES), metavar="[FAMILY]...")
@click.option("--layout", "layouts", multiple=True, type=click.Choice([*LAYOUTS, SHAPES]))
@click.option("--again", type=click.Choice(["failures", "all"]), help="Repeat what has a result.")
@click.option("--cpu-seconds", default=240, show_default=True, help="The limit for each rank.")
@click.option("--ranks", type=click.IntRange(1), help="At a time. By default one a core, up to 8.")
def main(results_file, families, layouts, again, cpu_seconds, ranks):
    """Run what RESULTS_FILE lacks, and append to it. Only dense families run under tp and pp."""
    preload("tests.families.warm")
    ranks = ranks or min(len(allowed_cpus()), _MOST_RANKS)
    for layout in layouts or [*LAYOUTS, SHAPES]:
        results = read_results(results_file)
        due = [each for each in families or FAMILIES if is_due(each, layout, results, again)]
        pool = ThreadPoolExecutor(max(ranks // plan_of(layout).world_size, 1))
        run_family = functools.partial(run, layout=layout, cpu_seconds=cpu_seconds)
        try:
            for result in pool.map(run_family, due):
                append_result(results_file, result)
                click.echo(_line(result))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def is_due(family, layout, results, again):
    alone, earlier = results.get((family, "one"), {}), results.get((family, layout))
    if layout not in ("one", SHAPES) and not alone.get("dense", not alone):
        return False
    return not earlier or again == "all" or bool(again and shortfall(earlier))


def _line(result):
    share = f", {result['own_share']:.0%} in our ops" if "own_share" in result else ""
    heading = f"{result['family']} {result['layout']} ({result.get('cpu_seconds', '?')} s)"
    return f"{heading}: {shortfall(result) or 'counts'}{share}"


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
