"""How a process behaves as one rank of several: who speaks, and how it ends."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from lorapass.cli.memory_errors import reporting_memory_errors
from lorapass.cli.terminal import (
    EXIT_BAD_INPUT,
    EXIT_FAULT,
    EXIT_INTERRUPTED,
    mute_notices,
    say,
)
from lorapass.distributed import launch_env
from lorapass.errors import LorapassError, PeerError
from lorapass.utils.files import replace_file
from lorapass.utils.text import printable

LAUNCHER_VARIABLE = "LORAPASS_LAUNCHER_PID"
_PR_SET_PDEATHSIG = 1


class ReportedError(NamedTuple):
    """A rank's error, as it reaches the launcher."""

    message: str
    time: float
    blames_a_peer: bool


@contextlib.contextmanager
def acting_as_a_rank() -> Iterator[None]:
    """Run a command as one rank, of which only the first speaks.

    A failure ends the process at once: an orderly exit could wait on a rank that hangs.
    """
    _die_with_launcher()
    if not launch_env.is_first_rank():
        mute_notices()
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with reporting_memory_errors():
            yield
    except LorapassError as error:
        _report(error)
        _exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        if launch_env.is_first_rank():
            say("\nInterrupted.")
        _exit(EXIT_INTERRUPTED)
    except Exception:
        say(traceback.format_exc().rstrip())
        _exit(EXIT_FAULT)


def reported_error(failure: Any) -> ReportedError | None:
    """What a failed rank has told the agent, if anything."""
    fields = failure.error_file_data.get("lorapass")
    return None if fields is None else ReportedError(*fields)


def _report(error: LorapassError) -> None:
    """Write the error to the agent's file, from which lorapass's launcher shows only the cause."""
    report = ReportedError(printable(str(error)), time.time(), isinstance(error, PeerError))
    details = {"py_callstack": report.message, "timestamp": str(int(report.time))}
    content = {"message": {"message": report.message, "extraInfo": details}, "lorapass": report}
    path = launch_env.error_file()
    with contextlib.suppress(OSError):
        if path and path.parent.is_dir() and path.suffix == ".json":
            replace_file(path, json.dumps(content).encode())  # The agent fails on half a file.
            if LAUNCHER_VARIABLE in os.environ:
                return
    say(f"Error on rank {launch_env.rank()}: {error}")


def _exit(status: int) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _die_with_launcher() -> None:
    """Have Linux kill this rank when its launcher dies, as it is in a session of its own."""
    if sys.platform != "linux" or not launch_env.has_elastic_agent():
        return
    launcher = os.environ.get(LAUNCHER_VARIABLE, str(os.getppid()))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if str(os.getppid()) != launcher:
        _exit(EXIT_FAULT)
