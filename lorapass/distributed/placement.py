"""Where a rank's threads run, and how many there are. What the user has set stays."""

import contextlib
import functools
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist

from lorapass.distributed.agreement import from_everyone
from lorapass.notices import notice
from lorapass.runtime.host import quota
from lorapass.runtime.host.cgroups import text_of
from lorapass.runtime.host.cores import allowed_cpus, cores_of, share_of
from lorapass.utils.text import count_of

# With any of these, the user has told OpenMP where its threads go, or to leave them free.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@functools.cache
def fit_threads_to_quota() -> None:
    """Lower torch's default threads, which ignore a CPU quota, and without MKL an affinity too."""
    threads = torch.get_num_threads()
    fitting = quota.within_quota(min(threads, _cpus_of_affinity() or threads))
    if fitting == threads:
        return
    if not _has_user_set_threads():
        torch.set_num_threads(fitting)
    elif quota.within_quota(threads) < threads and quota.WAIT_POLICY not in os.environ:
        notice(
            f"a cgroup gives this process the CPU time of {quota.own_quota():.3g} cores, which its "
            f"{threads} threads use up as they wait. Run {fitting}, or set "
            f"{quota.WAIT_POLICY}=PASSIVE before torch is imported."
        )


def pin_local_ranks() -> None:
    """Divide the cores among the ranks that may run on the same ones. A collective call.

    Linux then takes each rank's memory from its own NUMA node. A rank whose affinity is its own
    keeps it. So do those of a host with GPUs, which belong on their GPU's node.
    """
    fit_threads_to_quota()
    cpus = allowed_cpus()
    own = socket.gethostname(), text_of(_BOOT_ID), cpus  # Cloned hosts may have one name.
    sharers = [rank for rank, theirs in enumerate(from_everyone(own)) if theirs == own]
    if len(sharers) == 1 or not hasattr(os, "sched_setaffinity"):
        return
    cores = cores_of(cpus)
    if len(sharers) > len(cores):
        if variable := _binding_variable():
            notice(
                f"under {variable}, {len(sharers)} ranks TAKE TURNS on the same "
                f"{count_of(len(cores), 'core')}. Unset it, and each gets cores of its own."
            )
    elif not (torch.cuda.is_available() or any(name in os.environ for name in _BINDING_VARIABLES)):
        share = share_of(cores, sharers.index(dist.get_rank()), len(sharers))
        if not _has_user_set_threads():
            torch.set_num_threads(min(torch.get_num_threads(), len(cores) // len(sharers)))
        if torch.get_num_threads() <= len(own_cpus := frozenset[int]().union(*share)):
            _pin_all_threads(own_cpus)


def _cpus_of_affinity() -> int | None:
    """How many CPUs a cpuset or `taskset` leaves the process. None if all, or if unknown."""
    count = len(allowed_cpus())
    return count if count < (os.cpu_count() or 1) and not _binding_variable() else None


def _binding_variable() -> str | None:
    """The variable under which OpenMP binds the main thread, and so its children, to one core."""
    values = {name: os.environ.get(name, "").strip().lower() for name in _BINDING_VARIABLES}
    if values["OMP_PROC_BIND"] == "false":
        return None
    return next(filter(values.get, values), None)


def _has_user_set_threads() -> bool:
    """A call of `torch.set_num_threads` shows only as fewer than torch's one for each core."""
    return bool(quota.stated_threads()) or torch.get_num_threads() < len(cores_of(allowed_cpus()))


def _pin_all_threads(cpus: frozenset[int]) -> None:
    """An affinity belongs to one thread, and to those that it starts later."""
    try:
        os.sched_setaffinity(0, cpus)
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                os.sched_setaffinity(int(thread.name), cpus)
    except OSError as error:
        notice(f"the ranks are not pinned to cores of their own: {error.strerror}.")
