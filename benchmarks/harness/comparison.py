"""Tables whose rows each hold one figure of lorapass beside a peer's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness import report, workloads
from benchmarks.harness.measurement import Contender, Measurement, measure

SPEED = "tokens/s"


class Row(NamedTuple):
    work: str
    figure: str
    ours: float
    against: str
    theirs: float


def compare(
    workload: workloads.Workloads, contenders: Sequence[Contender]
) -> tuple[Measurement, ...]:
    with workload as work:
        results = tuple(ranks[0] for ranks in measure(contenders, work))
    report.print_comparison(*results)
    return results


def against_each(work: str, ours: Measurement, peers: Sequence[Measurement]) -> Iterator[Row]:
    for peer in peers:
        yield Row(work, SPEED, ours.tokens_per_s, peer.name, peer.tokens_per_s)
        yield Row(
            work, "peak MiB", ours.peak_over_imports_mib, peer.name, peer.peak_over_imports_mib
        )


def print_rows(rows: Sequence[Row], digits: int = 0) -> None:
    style = f".{digits}f"
    report.print_table(
        ["work", "figure", "lorapass", "against", "its figure", "ratio"],
        (
            [work, figure, f"{ours:{style}}", against, f"{theirs:{style}}", f"{ours / theirs:.2f}"]
            for work, figure, ours, against, theirs in rows
        ),
    )


unsloth_option = click.option(
    "--unsloth",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The Python of an environment with Unsloth.",
)
earlier_option = click.option(
    "--earlier",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The Python of an environment with another version of lorapass.",
)
