"""Spells out control characters in what other libraries print, as they quote configs and data."""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from lorapass.cli.terminal import say
from lorapass.utils.text import printable


class _PrintableRecord(logging.LogRecord):
    """A log record whose message has its control characters spelled out."""

    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextlib.contextmanager
def escaping_foreign_text() -> Iterator[None]:
    """Spell out control characters in log messages, warnings and a fault's traceback."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning
    logging.setLogRecordFactory(_PrintableRecord)
    warnings.formatwarning = lambda *a, **k: printable(format_warning(*a, **k))
    try:
        yield
    except Exception:
        sys.excepthook = _show_fault
        raise
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning


def _show_fault(*fault: Any) -> None:
    say("".join(traceback.format_exception(*fault)).rstrip())
