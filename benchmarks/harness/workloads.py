"""The work that contenders are given."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.measurement import Workload
from benchmarks.harness.ours import save_initial_adapter
from benchmarks.harness.texts import real_text
from lorapass import Plan
from lorapass.pretrained import open_pretrained


@contextlib.contextmanager
def full_batches(model: str, rows: int, length: int, steps: int, warmup: int) -> Iterator[Workload]:
    """Full batches of real text, and the adapter that every contender starts from."""
    corpus = real_text()
    batches = corpus.full_batches(open_pretrained(model).tokenizer(), warmup + steps, rows, length)
    report.print_machine()
    print(f"{model}, {rows} x {length} tokens of {corpus.name}; median of {steps} steps")
    with tempfile.TemporaryDirectory() as folder:
        # This also reads the checkpoint once, so that no contender waits for the disk.
        save_initial_adapter(model, Path(folder, "adapter"), Plan())
        yield Workload(model, Path(folder, "adapter"), batches, warmup)
