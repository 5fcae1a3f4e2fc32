"""What one changed line gains: PEFT under our backend, and SFTTrainer on our model."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import click

from benchmarks.harness import report, sft, workloads
from benchmarks.harness.measurement import STOCK_PEFT, measure

COMPILED_PEFT = dataclasses.replace(
    STOCK_PEFT, name='PEFT, backend="lorapass"', builder="benchmarks.harness.peer:compiled"
)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--rows", type=click.IntRange(1), default=2, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=512, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=5, help="Steps that are timed.")
def main(model: str, rows: int, length: int, steps: int) -> None:
    with workloads.full_batches(model, rows, length, steps, warmup=2) as workload:
        (compiled,), (stock,) = measure([COMPILED_PEFT, STOCK_PEFT], workload)
        report.print_comparison(compiled, stock)
        spawning = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as processes:
            ours, theirs = processes.map(sft.train, [workload] * 2, [True, False])
    figures = [f"{ours[0]:.0f}", f"{theirs[0]:.0f}", f"{ours[0] / theirs[0]:.2f}x"]
    report.print_table(["SFTTrainer", "lorapass", "PEFT", "ratio"], [["tokens/s", *figures]])
    report.print_losses({"lorapass": ours[1], "PEFT": theirs[1]})


if __name__ == "__main__":
    main()
