"""Tensor and sequence parallelism beside one process on the same cores, with and without MC2."""

import dataclasses

import click

from benchmarks.harness import report, workloads
from benchmarks.harness.layouts import across_slow_link, can_throttle, contender
from benchmarks.harness.measurement import measure


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--rows", type=click.IntRange(1), default=2, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=512, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=5, help="Steps that are timed.")
@click.option("--tp", type=click.IntRange(2), default=2)
@click.option("--gbits", type=click.IntRange(1), default=2, help="The slow link's total rate.")
def main(model: str, rows: int, length: int, steps: int, tp: int, gbits: int) -> None:
    on, off, unfused = (
        contender(f"TP+SP, mc2={mc2}", tp=tp, sp=True, mc2=mc2) for mc2 in ("on", "off", "unfused")
    )
    contenders = [
        contender("one process"),
        on,
        unfused,
        off,
        contender("TP, mc2=on", tp=tp, mc2="on"),
    ]
    slow = [across_slow_link(each, f"{gbits}gbit") for each in (on, off)] if can_throttle() else []
    with workloads.full_batches(model, rows, length, steps, warmup=1) as workload:
        results = measure([*contenders, *slow], dataclasses.replace(workload, counts_saved=True))
    report.print_layouts(results)
    speed = {ranks[0].name: ranks[0].tokens_per_s for ranks in results}
    pairs = {"MC2": (on, off), "the transport": (unfused, off), "the fusion": (on, unfused)}
    for cause, (first, second) in (
        pairs | ({"MC2 on the slow link": slow} if slow else {})
    ).items():
        print(f"Gain of {cause}: {speed[first.name] / speed[second.name]:.2f}x")


if __name__ == "__main__":
    main()
