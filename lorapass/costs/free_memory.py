"""Sizes as people write them, and how much memory this process may still take."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lorapass.distributed.launch_env import local_world_size
from lorapass.errors import PlanError

VARIABLE = "LORAPASS_MEMORY"
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18}) ?(?:([kmgt])(i?)b?|b?)", re.IGNORECASE)
_PREFIXES = "kmgt"
_CGROUPS = Path("/sys/fs/cgroup")


def parse_size(size: str | int, what: str = "memory") -> int:
    """Bytes, from a number of them or from text such as `24GiB` or `80 GB`. `24G` is `24GiB`."""
    count = size if type(size) in (int, float) and math.isfinite(float(size)) else 0
    if isinstance(size, str) and (found := _SIZE.fullmatch(size.strip())):
        number, prefix, is_binary = found.groups()
        base = 1024 if is_binary or not found[0].lower().endswith("b") else 1000
        count = int(float(number) * base ** (_PREFIXES.index(prefix.lower()) + 1 if prefix else 0))
    if int(count) < 1:
        raise PlanError(f"{what}={size!r} is invalid: it must be a size such as 24GiB or 500MB")
    return int(count)


def format_size(count: float) -> str:
    """Bytes as people write them, such as "1.50 GiB"."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.{2 if power > 2 else 1}f} {unit}"
    return f"{count:.0f} B"


def stated_memory() -> int | None:
    """The bytes that `LORAPASS_MEMORY` allows each rank, if it is set."""
    return parse_size(text, VARIABLE) if (text := os.environ.get(VARIABLE)) else None


def ranks_on_this_host(world_size: int) -> int:
    """How many of a run's ranks share this host's memory."""
    return min(local_world_size() or world_size, world_size)


def free_memory(ranks: int) -> int | None:
    """The free bytes for each of so many ranks on this host. None if that is unknown."""
    shared = [*_free_on_host(), *_free_in_cgroups(_CGROUPS, _text(Path("/proc/self/cgroup")))]
    limits = [*(free // ranks for free in shared), *_free_under_limits()]
    return max(min(limits), 0) if limits else None


def resident_memory() -> int:
    return _field(Path("/proc/self/status"), "VmRSS") or 0


def _free_on_host() -> Iterator[int]:
    if (available := _field(Path("/proc/meminfo"), "MemAvailable")) is not None:
        yield available
        return
    with contextlib.suppress(ValueError, OSError, AttributeError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _free_in_cgroups(root: Path, memberships: str) -> Iterator[int]:
    """The bytes left under the limit of this process's cgroup, and of each above it.

    Cached files count as free.
    """
    for line in memberships.splitlines():
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if controllers and "memory" not in controllers.split(","):
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        own = Path(path.lstrip("/"))
        for folder in (root / controllers / part for part in (own, *own.parents)):
            limit, used = (_text(folder / f"memory.{name}").strip() for name in names)
            if limit.isdecimal() and used.isdecimal():
                kinds = ("total_" * bool(controllers) + k for k in ("active_file", "inactive_file"))
                cached = sum(_field(folder / "memory.stat", kind) or 0 for kind in kinds)
                yield int(limit) - max(int(used) - cached, 0)


def _free_under_limits() -> Iterator[int]:
    with contextlib.suppress(ImportError):
        import resource

        for kind, counter in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - (_field(Path("/proc/self/status"), counter) or 0)


def _field(path: Path, name: str) -> int | None:
    found = re.search(rf"^{name}:?\s+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return found and int(found[1]) * (1024 if found[2] else 1)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
