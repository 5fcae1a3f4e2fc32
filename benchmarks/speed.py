"""The table of speed and memory: lorapass beside PEFT and Unsloth, on six kinds of work."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from matplotlib.figure import Figure

from benchmarks.harness import measurement, peak, workloads
from benchmarks.harness.comparison import (
    SPEED,
    Row,
    against_each,
    compare,
    print_rows,
    unsloth_option,
)
from benchmarks.harness.measurement import LORAPASS, STOCK_PEFT, Contender, Measurement, measure
from benchmarks.harness.texts import GSM8K, real_text
from benchmarks.harness.workloads import MEDIUM, SMALL, WIDE
from lorapass import Plan
from lorapass.pretrained import open_pretrained

TUNED = (measurement.PEFT_KEEPING_PAGES, measurement.PEFT_WITH_INDUCTOR)
_LENGTHS = (256, 1024, 1792, 2560)
_MANY_STEPS, _SETTLED = 500, 100


def against_tuned(work: str, ours: Measurement, tuned: Sequence[Measurement]) -> Row:
    best = max(each.tokens_per_s for each in tuned)
    return Row(work, SPEED, ours.tokens_per_s, "tuned PEFT", best)


def against_peaks(work: str, ours: Measurement, config: object, length: int) -> Iterator[Row]:
    rate = ours.tokens_per_s * peak.operations_per_token(config, length, Plan().rank)
    for compute_dtype, most in peak.measured_peaks().items():
        yield Row(work, "GFLOP/s", rate / 1e9, f"{compute_dtype} peak", most / 1e9)


def small(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    work, batches = "135M, 2 x 512", workloads.full_batches(SMALL, 2, 512, steps, warmup=2)
    ours, *peers = compare(batches, [LORAPASS, *TUNED, STOCK_PEFT, *others])
    yield from against_each(work, ours, peers[len(TUNED) :])
    yield against_tuned(work, ours, peers[: len(TUNED)])
    yield from against_peaks(work, ours, open_pretrained(SMALL).config, 512)


def medium(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    batches = workloads.full_batches(MEDIUM, 1, 1024, steps, warmup=1)
    ours, *peers = compare(batches, [LORAPASS, STOCK_PEFT, *others])
    yield from against_each("360M, 1 x 1024", ours, peers)


def padded(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    if not GSM8K.exists():
        print("No padded batches: ../shared/data/gsm8k is absent.")
        return
    batches = workloads.gsm8k_batches(SMALL, 8, steps, warmup=1)
    ours, *peers = compare(batches, [LORAPASS, STOCK_PEFT, *others])
    yield from against_each("135M, 8 GSM8K rows", ours, peers)


def wide(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    work = "4 layers of 7B, 1 x 512"
    batches = workloads.random_model(WIDE, 1, 512, steps, warmup=1)
    ours, *tuned = compare(batches, [LORAPASS, *TUNED])
    yield against_tuned(work, ours, tuned)
    yield from against_peaks(work, ours, WIDE, 512)


def long(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    work, batches = "135M, 1 x 2048, recompute", workloads.full_batches(SMALL, 1, 2048, steps, 1)
    recomputing = dataclasses.replace(LORAPASS, plan=Plan(recompute="full"))
    ours, *peers = compare(batches, [recomputing, measurement.CHECKPOINTED_PEFT])
    yield from against_each(work, ours, peers)


def growth(steps: int, others: Sequence[Contender]) -> Iterator[Row]:
    """Peaks only rise, so one process takes the short rows first."""
    corpus, tokenizer, rng = real_text(), open_pretrained(SMALL).tokenizer(), random.Random(0)
    lengths = [[rng.randint(8, 32), rng.randint(8, 32)] for _ in range(_MANY_STEPS)]
    batches = [corpus.ragged_batch(tokenizer, each) for each in lengths]
    batches += [corpus.full_batches(tokenizer, 1, 1, length)[0] for length in _LENGTHS]
    with workloads.of_batches(SMALL, batches, warmup=1) as workload:
        ((ours,),) = measure([LORAPASS], workload)
    short, (first, second, third, last) = ours.peaks_mib[:_MANY_STEPS], ours.peaks_mib[_MANY_STEPS:]
    print(f"peak MiB at {_LENGTHS} tokens: {first:.0f}, {second:.0f}, {third:.0f}, {last:.0f}")
    # At the shortest length, the peak may still be that of tracing.
    early, late = (
        1000 * rise / (_LENGTHS[2] - _LENGTHS[1]) for rise in (third - second, last - third)
    )
    yield Row("135M, 1792 to 2560 tokens", "MiB per 1000 tokens", late, "1024 to 1792", early)
    yield Row(
        "135M, 500 short steps", "peak MiB", short[-1], f"step {_SETTLED}", short[_SETTLED - 1]
    )


WORK = {each.__name__: each for each in (small, medium, padded, wide, long, growth)}


def save_chart(rows: Sequence[Row], file: Path) -> None:
    speeds = [row for row in reversed(rows) if row.figure == SPEED]
    figure = Figure(figsize=(8, 1 + 0.45 * len(speeds)), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="lorapass's tokens/s, as a multiple of the peer's")
    labels = [f"{row.work}\nagainst {row.against}" for row in speeds]
    bars = axes.barh(labels, [row.ours / row.theirs for row in speeds], height=0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(list(WORK)), multiple=True, help="May be repeated.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Steps that are timed.")
@unsloth_option
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="A PNG to write.")
def main(only: tuple[str, ...], steps: int, unsloth: Path | None, chart: Path | None) -> None:
    others = measurement.unsloth_contenders(unsloth)
    rows = [row for name in only or WORK for row in WORK[name](steps, others)]
    print_rows(rows)
    if chart is not None:
        save_chart(rows, chart)


if __name__ == "__main__":
    main()
