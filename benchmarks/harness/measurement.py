"""Train a contender in a fresh process, and measure its time and memory. Linux only."""

import os
import pickle
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.harness.learner import Batch, train
from benchmarks.harness.memory import MIB, counting_saved, frozen_mib, process_mib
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
    wrapper: tuple[str, ...] = ()  # A command that runs the contender's.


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
    loading_peak_mib: float  # Over imports.
    weights_mib: float
    weights_but_embedding_mib: float
    saved_mib: float  # What autograd saves in the first step, for all of its micro-batches.


def measure(contender: Contender, workload: Workload) -> Measurement:
    return measure_ranks(contender, workload)[0]


def measure_ranks(contender: Contender, workload: Workload) -> list[Measurement]:
    """Several ranks run under torchrun, and divide this process's cores."""
    print(f"running {contender.name} ...", file=sys.stderr)
    ranks, launcher, threads = contender.plan.world_size, [], {}
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launcher += [sys.executable]
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps((contender, workload, time.monotonic())))
        program = f"import sys, {__name__} as this; this.work(sys.argv[1])"
        subprocess.run(
            [*contender.wrapper, sys.executable, *launcher, "-c", program, folder],
            env={**os.environ, **threads, **contender.environment},
            stdout=sys.stderr,
            check=True,
        )
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def work(folder: str) -> None:
    """The child's side of `measure`. The monotonic clock is the same in every process."""
    contender, workload, launched = pickle.loads(Path(folder, "job").read_bytes())
    build = pkgutil.resolve_name(contender.builder)
    imports_mib = process_mib("VmRSS")
    learner = build(workload.model_name, workload.adapter, contender.plan)
    loading_peak_mib = process_mib("VmHWM")
    steps = train(learner, workload.batches)
    with counting_saved(learner.model) as saved:
        losses, ends = [next(steps)], [time.monotonic()]
    for loss in steps:
        losses.append(loss)
        ends.append(time.monotonic())
    speeds = [
        _real_tokens(batch) / (end - start)
        for batch, start, end in zip(workload.batches[1:], ends, ends[1:], strict=False)
    ]
    peak_mib = process_mib("VmHWM")
    embedding = [*learner.model.get_input_embeddings().parameters()]
    embedding += learner.model.get_output_embeddings().parameters()
    measurement = Measurement(
        contender.name,
        learner.description,
        losses,
        tokens_per_s=statistics.median(speeds[workload.warmup_steps - 1 :]),
        first_step_s=ends[0] - launched,
        peak_mib=peak_mib,
        peak_over_imports_mib=peak_mib - imports_mib,
        loading_peak_mib=loading_peak_mib - imports_mib,
        weights_mib=frozen_mib(learner.model),
        weights_but_embedding_mib=frozen_mib(learner.model, without=embedding),
        saved_mib=sum(saved.values()) / MIB,
    )
    Path(folder, os.environ.get("RANK", "0")).write_bytes(pickle.dumps(measurement))


def _real_tokens(batch: Batch) -> int:
    mask = batch.get("attention_mask")
    return batch["input_ids"].numel() if mask is None else int(mask.sum())
