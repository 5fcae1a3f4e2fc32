"""Speed, start-up time and memory of lorapass and of stock PEFT with bitsandbytes."""

import tempfile
from pathlib import Path

import click

from benchmarks.harness import ours, report
from benchmarks.harness.measurement import LORAPASS, STOCK_PEFT, Workload, measure
from benchmarks.harness.texts import real_text
from lorapass.pretrained import open_pretrained


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--rows", type=click.IntRange(1), default=2, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=512, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=10, help="Steps that are timed.")
@click.option("--warmup", type=click.IntRange(0), default=2, help="Untimed steps before them.")
def main(model: str, rows: int, length: int, steps: int, warmup: int) -> None:
    corpus = real_text()
    batches = corpus.full_batches(open_pretrained(model).tokenizer(), warmup + steps, rows, length)
    report.print_machine()
    print(f"{model}, {rows} x {length} tokens of {corpus.name}; median of {steps} steps")
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(model, Path(folder, "adapter"), batches, warmup)
        # This also reads the checkpoint once, so that neither contender waits for the disk.
        ours.save_initial_adapter(model, workload.adapter, LORAPASS.plan)
        report.print_comparison(measure(LORAPASS, workload), measure(STOCK_PEFT, workload))


if __name__ == "__main__":
    main()
