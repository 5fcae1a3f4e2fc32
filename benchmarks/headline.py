"""The headline table: lorapass beside Unsloth, an earlier version, and itself in other layouts."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import torch
import transformers

from benchmarks.harness import measurement, workloads
from benchmarks.harness.comparison import (
    SPEED,
    Row,
    against_each,
    compare,
    earlier_option,
    print_rows,
    unsloth_option,
)
from benchmarks.harness.layouts import across_slow_link, can_throttle, contender
from benchmarks.harness.measurement import LORAPASS, Contender, measure
from benchmarks.harness.texts import GSM8K
from benchmarks.harness.workloads import MEDIUM, SMALL, WIDE

_TOY = transformers.LlamaConfig(
    num_hidden_layers=2, hidden_size=64, intermediate_size=256, num_attention_heads=1,
    vocab_size=1000, max_position_embeddings=2**15,
)  # fmt: skip
_LONG_ROWS = (4096, 8192, 16384, 32768)
_PLAIN = Contender("plain transformers", measurement.UNQUANTIZED_PEFT.builder)


@dataclasses.dataclass(frozen=True)
class Table:
    """Each method gives the rows of one kind of work. A list of peers may be empty."""

    steps: int
    unsloth: Sequence[Contender]
    earlier: Sequence[Contender]

    def small(self) -> Iterator[Row]:
        batches = workloads.full_batches(SMALL, 2, 512, self.steps, warmup=2)
        return _beside("135M, 2 x 512", batches, [*self.unsloth, *self.earlier])

    def medium(self) -> Iterator[Row]:
        batches = workloads.full_batches(MEDIUM, 1, 1024, self.steps, warmup=1)
        return _beside("360M, 1 x 1024", batches, [*self.unsloth, *self.earlier])

    def wide(self) -> Iterator[Row]:
        batches = workloads.random_model(WIDE, 1, 512, self.steps, warmup=1)
        return _beside("4 layers of 7B, 1 x 512", batches, self.earlier)

    def padded(self) -> Iterator[Row]:
        return self._gsm8k("135M, 8 GSM8K rows", prompt_tokens=0)

    def prompted(self) -> Iterator[Row]:
        return self._gsm8k("135M, 8 GSM8K rows after one prompt", prompt_tokens=400)

    def long(self) -> Iterator[Row]:
        """Peaks only rise, so one process takes the short rows first."""
        rows = [torch.randint(_TOY.vocab_size, (1, length)) for length in (64, *_LONG_ROWS)]
        batches = [{"input_ids": ids, "labels": ids} for ids in rows]
        with workloads.random_weights(_TOY, batches, warmup=1) as workload:
            (ours,), (plain,) = measure([LORAPASS, _PLAIN], workload)
        for length, *peaks in zip(_LONG_ROWS, ours.peaks_mib[1:], plain.peaks_mib[1:], strict=True):
            yield Row(f"a toy model, 1 x {length}", "peak MiB", peaks[0], plain.name, peaks[1])

    def tensor(self) -> Iterator[Row]:
        sharded = contender("tp=2 with SP", tp=2, sp=True)
        on, off = (contender(f"mc2={mc2}", tp=2, sp=True, mc2=mc2) for mc2 in ("on", "off"))
        pairs = [(sharded, contender("one process"))]
        if can_throttle():
            pairs.append((across_slow_link(on, "2gbit"), across_slow_link(off, "2gbit")))
        return _in_pairs(workloads.full_batches(SMALL, 2, 512, self.steps, warmup=1), pairs)

    def pipeline(self) -> Iterator[Row]:
        staged = contender("pp=2, 16 micro-batches of 512", pp=2, microbatches=16)
        # Eight times two rows are as fast as sixteen at once, and fit any machine.
        whole = contender("one process", microbatches=8)
        batches = workloads.full_batches(SMALL, 16, 512, min(self.steps, 2), warmup=1)
        return _in_pairs(batches, [(staged, whole)])

    def _gsm8k(self, work: str, prompt_tokens: int) -> Iterator[Row]:
        if not GSM8K.exists():
            print(f"No {work}: ../shared/data/gsm8k is absent.")
            return
        batches = workloads.gsm8k_batches(SMALL, 8, self.steps, 1, prompt_tokens)
        yield from _beside(work, batches, self.unsloth)


def _beside(work: str, batches: workloads.Workloads, peers: Sequence[Contender]) -> Iterator[Row]:
    ours, *theirs = compare(batches, [LORAPASS, *peers])
    return against_each(work, ours, theirs)


def _in_pairs(
    batches: workloads.Workloads, pairs: Sequence[tuple[Contender, Contender]]
) -> Iterator[Row]:
    results = compare(batches, [each for pair in pairs for each in pair])
    for ours, theirs in zip(results[::2], results[1::2], strict=True):
        yield Row(f"135M, {ours.name}", SPEED, ours.tokens_per_s, theirs.name, theirs.tokens_per_s)


WORK = ("small", "medium", "wide", "padded", "prompted", "long", "tensor", "pipeline")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(WORK), multiple=True, help="May be repeated.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Steps that are timed.")
@unsloth_option
@earlier_option
def main(only: tuple[str, ...], steps: int, unsloth: Path | None, earlier: Path | None) -> None:
    with measurement.earlier_contenders(earlier) as versions:
        table = Table(steps, measurement.unsloth_contenders(unsloth), versions)
        print_rows([row for name in only or WORK for row in getattr(table, name)()])


if __name__ == "__main__":
    main()
