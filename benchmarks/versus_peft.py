"""Speed, start-up time and memory of lorapass and of stock PEFT with bitsandbytes."""

import click

from benchmarks.harness import report, workloads
from benchmarks.harness.measurement import LORAPASS, STOCK_PEFT, measure


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--rows", type=click.IntRange(1), default=2, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=512, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=10, help="Steps that are timed.")
@click.option("--warmup", type=click.IntRange(1), default=2, help="Untimed steps before them.")
def main(model: str, rows: int, length: int, steps: int, warmup: int) -> None:
    with workloads.full_batches(model, rows, length, steps, warmup) as workload:
        (ours,), (theirs,) = measure([LORAPASS, STOCK_PEFT], workload)
    report.print_comparison(ours, theirs)


if __name__ == "__main__":
    main()
