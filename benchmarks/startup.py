"""The wait for a first step, and for the first call of each other kind."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.harness import delays, workloads
from benchmarks.harness.comparison import Row, compare, earlier_option, print_rows, unsloth_option
from benchmarks.harness.measurement import LORAPASS, STOCK_PEFT, unsloth_contenders
from benchmarks.harness.workloads import SMALL


def delays_under(python: str | Path, subject: str | int) -> dict[str, float]:
    # -P keeps the folder of the script, whose modules have common names, off the path.
    command = [python, "-P", delays.__file__, str(subject)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def first_step(unsloth: Path | None) -> Iterator[Row]:
    batches = workloads.full_batches(SMALL, 2, 512, steps=1, warmup=1)
    ours, *peers = compare(batches, [LORAPASS, STOCK_PEFT, *unsloth_contenders(unsloth)])
    for peer in peers:
        for figure, title in (("first_step_s", "launch"), ("after_imports_s", "imports")):
            figures = getattr(ours, figure), peer.name, getattr(peer, figure)
            yield Row("135M, 2 x 512", f"s from {title} to end of step 1", *figures)


def depth() -> Iterator[Row]:
    shallow, deep = delays_under(sys.executable, 5), delays_under(sys.executable, 80)
    for part, seconds in deep.items():
        yield Row("80 tiny layers", f"s of first step's delay, {part}", seconds, "5", shallow[part])


def new_modes(earlier: Path | None) -> Iterator[Row]:
    ours = delays_under(sys.executable, SMALL)
    theirs = delays_under(earlier, SMALL) if earlier else dict.fromkeys(ours, float("nan"))
    for mode, seconds in ours.items():
        yield Row(f"135M, first {mode}", "s of delay", seconds, "earlier version", theirs[mode])


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["first-step", "depth", "modes"]), multiple=True)
@unsloth_option
@earlier_option
def main(only: tuple[str, ...], unsloth: Path | None, earlier: Path | None) -> None:
    work = {"first-step": first_step(unsloth), "depth": depth(), "modes": new_modes(earlier)}
    print_rows([row for name in only or work for row in work[name]], digits=1)


if __name__ == "__main__":
    main()
