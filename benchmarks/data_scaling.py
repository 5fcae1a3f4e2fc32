"""Time and memory to prepare GSM8K once and many times over, each in a new process. Linux only."""

import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness import report
from benchmarks.harness.texts import GSM8K
from lorapass.data.examples import load_examples
from lorapass.data.rows import check_rows
from lorapass.pretrained import open_pretrained


class Cost(NamedTuple):
    rows: int
    seconds: float
    cpu_seconds: float
    peak_mib: float
    peak_over_tokenizer_mib: float


_TITLES = ("rows", "seconds", "CPU seconds", "peak memory, MiB", "peak over the tokenizer, MiB")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option(
    "--data",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=GSM8K / "train.jsonl",
    show_default="../shared/data/gsm8k/train.jsonl",
    help="Rows as JSON Lines.",
)
@click.option("--times", type=click.IntRange(2), default=10)
@click.option(
    "--format", "suffix", type=click.Choice(["jsonl", "json", "parquet"]), default="jsonl"
)
def main(model: str, data: Path, times: int, suffix: str) -> None:
    with data.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"rows.{suffix}")
        for copies in (1, times):
            write(records * copies, path)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                costs.append(process.submit(prepare, path, model).result())
    report.print_machine()
    report.print_table(
        [suffix, "once", f"{times} times", "ratio"],
        (
            [title, f"{once:,.{digits}f}", f"{many:,.{digits}f}", f"{many / once:.2f}x"]
            for title, digits, once, many in zip(_TITLES, (0, 1, 1, 0, 0), *costs, strict=True)
        ),
    )


def write(records: list[dict[str, object]], path: Path) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))


def prepare(path: Path, model: str) -> Cost:
    """What `lorapass train` does with its data: check it, and then tokenize it."""
    pretrained = open_pretrained(model)
    tokenizer = pretrained.tokenizer()
    before_mib, start, cpu_start = memory_mib("VmRSS"), time.monotonic(), time.process_time()
    check_rows(path)
    rows = len(load_examples(path, tokenizer, pretrained.config))
    seconds, cpu_seconds = time.monotonic() - start, time.process_time() - cpu_start
    peak_mib = memory_mib("VmHWM")
    return Cost(rows, seconds, cpu_seconds, peak_mib, peak_mib - before_mib)


def memory_mib(counter: str) -> float:
    (kib,) = re.findall(rf"{counter}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


if __name__ == "__main__":
    main()
