"""lorapass beside PEFT on unquantized weights, which is the faster PEFT on a CPU with AMX."""

import click

from benchmarks.harness import report, workloads
from benchmarks.harness.comparison import compare
from benchmarks.harness.measurement import LORAPASS, UNQUANTIZED_PEFT
from benchmarks.harness.workloads import MEDIUM, SMALL, WIDE

# Each with the ratio that is aimed at on such a CPU.
WORK = {
    "small": (2, lambda steps: workloads.full_batches(SMALL, 2, 512, steps, warmup=2)),
    "padded": (3, lambda steps: workloads.gsm8k_batches(SMALL, 8, steps, warmup=2)),
    "medium": (1.5, lambda steps: workloads.full_batches(MEDIUM, 1, 1024, steps, warmup=2)),
    "wide": (1.5, lambda steps: workloads.random_model(WIDE, 1, 512, steps, warmup=2)),
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(list(WORK)), multiple=True, help="May be repeated.")
@click.option("--steps", type=click.IntRange(1), default=5, help="Steps that are timed.")
def main(only: tuple[str, ...], steps: int) -> None:
    rows = []
    for name in only or WORK:
        aim, workload = WORK[name]
        results = compare(workload(steps), [LORAPASS, UNQUANTIZED_PEFT])
        ours, theirs = (each.tokens_per_s for each in results)
        rows.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", str(aim)])
    report.print_table(["work", "tokens/s", UNQUANTIZED_PEFT.name, "ratio", "aim with AMX"], rows)


if __name__ == "__main__":
    main()
