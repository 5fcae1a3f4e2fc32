"""Train a contender in a fresh process, and measure its time and memory. Linux only."""

import os
import pickle
import pkgutil
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.learner import Batch, train
from lorapass import Plan


@dataclass(frozen=True)
class Contender:
    """`builder` is `module:function`, so that a process imports only its own contender.

    The function takes a model's name, an adapter folder and the plan, and returns a `Learner`.
    """

    name: str
    builder: str
    plan: Plan = field(default_factory=Plan)
    environment: Mapping[str, str] = field(default_factory=dict)


LORAPASS = Contender("lorapass", "benchmarks.harness.ours:learner")
STOCK_PEFT = Contender("stock PEFT", "benchmarks.harness.peer:stock")


@dataclass(frozen=True)
class Workload:
    model_name: str
    adapter: Path
    batches: list[Batch]
    warmup_steps: int


@dataclass(frozen=True)
class Measurement:
    name: str
    description: str
    losses: list[float]
    tokens_per_s: float  # The median of the steps after warm-up.
    first_step_s: float  # From the start of the process.
    peak_mib: float
    peak_over_imports_mib: float


def measure(contender: Contender, workload: Workload) -> Measurement:
    print(f"running {contender.name} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job"), Path(folder, "result")
        job.write_bytes(pickle.dumps((contender, workload, time.monotonic())))
        program = f"import sys, {__name__} as this; this.work(*sys.argv[1:])"
        subprocess.run(
            [sys.executable, "-c", program, job, result],
            env={**os.environ, **contender.environment},
            stdout=sys.stderr,
            check=True,
        )
        return pickle.loads(result.read_bytes())


def work(job: str, result: str) -> None:
    """The child's side of `measure`. The monotonic clock is the same in every process."""
    contender, workload, launched = pickle.loads(Path(job).read_bytes())
    build = pkgutil.resolve_name(contender.builder)
    imports_mib = _memory_mib("VmRSS")
    learner = build(workload.model_name, workload.adapter, contender.plan)
    losses, ends = [], [time.monotonic()]
    for loss in train(learner, workload.batches):
        losses.append(loss)
        ends.append(time.monotonic())
    speeds = [
        _real_tokens(batch) / (end - start)
        for batch, start, end in zip(workload.batches, ends, ends[1:], strict=False)
    ]
    peak_mib = _memory_mib("VmHWM")
    measurement = Measurement(
        contender.name,
        learner.description,
        losses,
        tokens_per_s=statistics.median(speeds[workload.warmup_steps :]),
        first_step_s=ends[1] - launched,
        peak_mib=peak_mib,
        peak_over_imports_mib=peak_mib - imports_mib,
    )
    Path(result).write_bytes(pickle.dumps(measurement))


def _real_tokens(batch: Batch) -> int:
    mask = batch.get("attention_mask")
    return batch["input_ids"].numel() if mask is None else int(mask.sum())


def _memory_mib(counter: str) -> float:
    # Not getrusage, whose peak starts from the parent's.
    (kib,) = re.findall(rf"{counter}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024
