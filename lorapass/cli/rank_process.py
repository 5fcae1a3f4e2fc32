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
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lorapass.cli.memory_errors import reporting_memory_errors
from lorapass.cli.terminal import (
    EXIT_BAD_INPUT,
    EXIT_FAULT,
    EXIT_INTERRUPTED,
    mute_notices,
    printable,
    say,
)
from lorapass.errors import LorapassError, PeerError
from lorapass.training.ranks import is_first_rank

LAUNCHER_VARIABLE = "LORAPASS_LAUNCHER_PID"
_PR_SET_PDEATHSIG = 1


class ReportedError(NamedTuple):
    message: str
    time: float
    blames_a_peer: bool


@contextlib.contextmanager
def acting_as_a_rank() -> Iterator[None]:
    """A failure ends the process at once: an orderly exit could wait on a peer that hangs."""
    _die_with_launcher()
    if not is_first_rank():
        mute_notices()
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with reporting_memory_errors():
            yield
    except LorapassError as error:
        _report(error)
        _exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        if is_first_rank():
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
    """Through the agent's error file, from which lorapass's launcher shows only the cause."""
    report = ReportedError(printable(str(error)), time.time(), isinstance(error, PeerError))
    details = {"py_callstack": report.message, "timestamp": str(int(report.time))}
    content = {"message": {"message": report.message, "extraInfo": details}, "lorapass": report}
    with contextlib.suppress(KeyError, OSError):
        path = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
        if path.parent.is_dir() and path.suffix == ".json":
            draft = path.with_suffix(".draft")  # The agent fails on half a file.
            draft.write_text(json.dumps(content))
            draft.replace(path)
            if LAUNCHER_VARIABLE in os.environ:
                return
    say(f"Error on rank {os.environ['RANK']}: {error}")


def _exit(status: int) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _die_with_launcher() -> None:
    """The agent starts ranks in sessions of their own, where they would outlive it."""
    if sys.platform != "linux" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = os.environ.get(LAUNCHER_VARIABLE, str(os.getppid()))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if str(os.getppid()) != launcher:
        _exit(EXIT_FAULT)
