"""The variables that torchrun, or a launcher like it, sets for each rank. Imports no torch."""

import os
from pathlib import Path


def is_launched() -> bool:
    """Whether torchrun, or anything that sets its variables, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    """Whether this process is rank 0, or the only one."""
    return rank() == 0


def rank() -> int:
    """This process's rank among all hosts' ranks; 0 without a launcher."""
    return (_number("RANK") or 0) if is_launched() else 0


def world_size() -> int:
    """The number of ranks on all hosts; 1 without a launcher."""
    return (_number("WORLD_SIZE") or 1) if is_launched() else 1


def local_rank() -> int | None:
    """This process's number among the ranks of its host, if the launcher gives one."""
    return _number("LOCAL_RANK")


def local_world_size() -> int | None:
    """The number of ranks on this host, if the launcher gives it."""
    return _number("LOCAL_WORLD_SIZE")


def has_elastic_agent() -> bool:
    """Whether the launcher is torch's elastic agent, as with torchrun and `lorapass train`."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def error_file() -> Path | None:
    """The file from which the elastic agent reads why this rank failed."""
    name = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(name) if name else None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
