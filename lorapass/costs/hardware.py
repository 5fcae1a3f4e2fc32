"""Processors and links, and the time that work and collectives take on them."""

import dataclasses
import functools
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from lorapass.config.plan import Plan
from lorapass.costs.liveness import Exchange
from lorapass.costs.ops import Work
from lorapass.errors import PlanError, did_you_mean
from lorapass.passes.tensor_parallel.traffic import ALL_REDUCE, SEND, Collective
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.ops.linear.site import compute_dtype_for

GIB = 2**30
GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Link:
    """What one rank can send in a second, and the seconds that any message takes."""

    name: str
    bandwidth: float
    latency: float

    def seconds(self, collective: Collective, ranks: int) -> float:
        if collective.kind == SEND:
            return self.latency + collective.bytes / self.bandwidth
        rounds = (ranks - 1) * (2 if collective.kind == ALL_REDUCE else 1)
        return rounds * (self.latency + collective.bytes / ranks / self.bandwidth)


@dataclass(frozen=True)
class Device:
    """One rank's processor, by what it sustains in a second, and its links.

    `link` joins the `per_host` ranks of a host, and `network` the hosts.
    """

    name: str
    linear_flops: float
    other_flops: float
    bandwidth: float
    weights: float
    call_seconds: float
    link: Link
    network: Link
    per_host: int
    is_gpu: bool = False
    memory: int | None = None

    def seconds(self, work: Work) -> float:
        return (
            work.linear_flops / self.linear_flops
            + work.other_flops / self.other_flops
            + work.bytes_moved / self.bandwidth
            + work.weights_read / self.weights
            + work.calls * self.call_seconds
        )

    def link_among(self, first: int, last: int) -> Link:
        """The slowest between these ranks and those in between."""
        return self.link if first // self.per_host == last // self.per_host else self.network

    def exchange_seconds(self, exchange: Exchange, ranks: int, tokens: int) -> float:
        """What a tensor-parallel collective adds to its op. MC2 runs the op once for each rank."""
        link = self.link_among(0, ranks - 1)
        seconds, work = link.seconds(exchange.collective, ranks), exchange.beside
        if tokens < exchange.collective.fused_from[link.name != SHARED_MEMORY.name]:
            return seconds
        again = self.seconds(Work(weights_read=work.weights_read, calls=work.calls))
        hidden = min(seconds, self.seconds(work)) * (ranks - 1) / ranks
        return seconds - hidden + (ranks - 1) * again

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return f"{self.name}, {self.linear_flops / 1e9:,.0f} GFLOP/s a rank"


def _link(name: str, gigabytes: float, microseconds: float) -> Link:
    """From the published rate in one direction, of which collectives get about three quarters."""
    return Link(name, 0.75 * gigabytes * 1e9, microseconds * 1e-6)


SHARED_MEMORY = Link("shared-memory", 4e9, 100e-6)
LOOPBACK = Link("loopback", 0.5e9, 500e-6)
LINKS = {
    link.name: link
    for link in (
        _link("nvlink3", 300, 2),
        _link("nvlink4", 450, 2),
        _link("nvlink5", 900, 2),
        _link("pcie3", 16, 5),
        _link("pcie4", 32, 5),
        _link("pcie5", 64, 5),
        _link("ib200", 25, 8),
        _link("ib400", 50, 8),
        _link("eth10", 1.25, 50),
        _link("eth25", 3.125, 30),
        _link("eth100", 12.5, 20),
    )
}
# The makers' figures: GiB that a program can use, dense bf16 and fp32 TFLOP/s, and GB/s.
GPUS: dict[str, tuple[float, float, float, float, str, str]] = {
    "a10": (22, 125, 31.2, 600, "pcie4", "eth100"),
    "a100-40gb": (39, 312, 19.5, 1555, "nvlink3", "ib200"),
    "a100-80gb": (79, 312, 19.5, 2039, "nvlink3", "ib200"),
    "h100": (79, 989, 67, 3350, "nvlink4", "ib400"),
    "h200": (139, 989, 67, 4800, "nvlink4", "ib400"),
    "l4": (22, 121, 30.3, 300, "pcie4", "eth100"),
    "l40s": (44, 362, 91.6, 864, "pcie4", "eth100"),
    "rtx3090": (23.5, 71, 35.6, 936, "pcie4", "eth10"),
    "rtx4090": (23.5, 165, 82.6, 1008, "pcie4", "eth10"),
}
_ALIASES = {"a100": "a100-80gb", "h100-80gb": "h100", "nvlink": "nvlink4", "pcie": "pcie4"}
# One core's peak in fp32, in GFLOP/s at 3 GHz, and how many times faster other arithmetics are.
# Memory feeds AMX at about a third of its peak.
_CORE_PEAKS = {"avx2": 96, "portable": 24} | dict.fromkeys(
    ("amx", "onednn", "avx512bf16", "avx512vnni", "avx512"), 192
)
_SPEEDUPS = {
    ("amx", torch.bfloat16): 6,
    ("onednn", torch.bfloat16): 6,
    ("avx512bf16", torch.bfloat16): 2,
    ("avx512vnni", torch.int16): 2,
    ("avx2", torch.int16): 2,
}
_SPIN_OPERATIONS = 10**9


@dataclass(frozen=True)
class Hardware:
    """A named `gpu`, or else this machine, whose speed is nominal unless it is to be `measured`.

    `link` joins a host's ranks, and `network` the hosts.
    """

    gpu: str | None = None
    link: str | None = None
    network: str | None = None
    measured: bool = False

    def __post_init__(self) -> None:
        for field, known in (("gpu", GPUS), ("link", LINKS), ("network", LINKS)):
            if (given := getattr(self, field)) is None:
                continue
            name = _ALIASES.get(str(given).lower(), str(given).lower())
            if name not in known:
                raise PlanError(
                    f"{field}={given!r} is unknown.{did_you_mean(name, known)} "
                    f"The choices are: {', '.join(known)}."
                )
            object.__setattr__(self, field, name)
        if self.gpu and self.measured:
            raise PlanError("only this machine can be measured, not a named gpu")
        if self.network and not self.gpu:
            raise PlanError("network= joins hosts of a named gpu; for this machine, name a link")

    def plan_for(self, plan: Plan) -> Plan:
        """With the arithmetic that `precision="auto"` means there."""
        is_open = self.gpu is not None and plan.precision == "auto"
        return dataclasses.replace(plan, precision="bf16") if is_open else plan

    def device(self, plan: Plan) -> Device:
        return self._this_machine(plan) if self.gpu is None else self._gpu(self.gpu, plan)

    def _gpu(self, name: str, plan: Plan) -> Device:
        """Matmuls are assumed to reach 60% of the peak, attention 40%, and copies 75%."""
        gib, half, single, gigabytes, link, network = GPUS[name]
        peak, bandwidth = 1e12 * (single if plan.precision == "fp32" else half), 0.75e9 * gigabytes
        # A 4-bit weight is read, written as bf16, and read again.
        per_weight = 2 if plan.quant == "none" else 4.5
        return Device(
            name, 0.6 * peak, 0.4 * peak, bandwidth, bandwidth / per_weight, 20e-6,
            LINKS[self.link or link], LINKS[self.network or network], GPUS_PER_HOST,
            is_gpu=True, memory=int(gib * GIB),
        )  # fmt: skip

    def _this_machine(self, plan: Plan) -> Device:
        """The ranks divide this process's threads, or take turns on its cores."""
        cpu, ranks = torch.device("cpu"), plan.world_size
        kernel: Any = kernel_for(cpu)
        compute_dtype = compute_dtype_for(plan.precision, cpu)
        single = _CORE_PEAKS.get(kernel.name, 96) * 1e9
        peak = single * _SPEEDUPS.get((kernel.name, compute_dtype), 1)
        all_threads = torch.get_num_threads()
        # The tiles' peak is never sustained, so with them fp32 tells a core's speed.
        spun, nominal = (torch.float32, single) if peak > 2 * single else (compute_dtype, peak)
        speed = _measured_peak(kernel, spun, all_threads) / nominal if self.measured else 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = max(1, all_threads // ranks)
        turns = min(1, (cores or 1) / (threads * ranks))
        # Threads wait for each other in every op, and some ops use only one.
        power = speed * turns * threads / (1 + 0.12 * (threads - 1) ** 0.7)
        named = LINKS[self.link] if self.link else None
        link = named or (LOOPBACK if plan.mc2 == "off" else SHARED_MEMORY)
        return Device(
            f"this CPU ({kernel.name})", 0.6 * peak * power, 0.4 * single * power, 8e9 * power,
            4e9 * power, 150e-6 / turns, link, named or LOOPBACK, ranks,
        )  # fmt: skip


@functools.cache
def _measured_peak(kernel: Any, compute_dtype: torch.dtype, threads: int) -> float:
    """Of one thread: the best of a few short runs. Once, or noise would rank the plans."""
    square = torch.ones(512, 512)
    best = 0.0
    for _ in range(5):
        began = time.perf_counter()
        if hasattr(kernel, "spin"):
            operations = kernel.spin(compute_dtype, _SPIN_OPERATIONS)
        else:
            operations = 2 * len(square @ square) ** 3
        best = max(best, operations / (time.perf_counter() - began))
    return best / threads
