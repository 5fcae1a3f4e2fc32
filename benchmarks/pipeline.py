"""A pipeline beside one process on the same cores: speed, and each rank's memory."""

import dataclasses

import click

from benchmarks.harness import report, workloads
from benchmarks.harness.measurement import LORAPASS, measure
from lorapass import Plan


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M")
@click.option("--rows", type=click.IntRange(1), default=8, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=256, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Steps that are timed.")
@click.option("--pp", type=click.IntRange(2), default=2)
@click.option("--microbatches", type=click.IntRange(1), default=8)
@click.option("--schedule", default="1f1b")
def main(model: str, rows: int, length: int, steps: int, **layout: object) -> None:
    plan = Plan(**layout)
    name = f"pp={plan.pp}, {plan.microbatches} micro-batches, {plan.schedule}"
    contenders = [
        dataclasses.replace(LORAPASS, name="one process"),
        dataclasses.replace(LORAPASS, name=name, plan=plan),
    ]
    with workloads.full_batches(model, rows, length, steps, warmup=1) as workload:
        report.print_layouts(measure(contenders, dataclasses.replace(workload, counts_saved=True)))


if __name__ == "__main__":
    main()
