"""Where a row is in its file, and counts of what happened to rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lorapass.errors import DataError
from lorapass.notices import notice
from lorapass.utils.text import count_of


class RowLocation(NamedTuple):
    """A row of a file, as messages name it."""

    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}" + (f" (line {self.line})" if self.line else "")

    def error(self, problem: object) -> DataError:
        return DataError(f"{self}: {problem}")


@contextmanager
def within(where: object) -> Iterator[None]:
    """Puts `where` in front of the message of a `DataError`."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{where}: {error}") from None


class Tally:
    """Counts the rows that were changed or left out, so that each cause gets one notice."""

    def __init__(self) -> None:
        self.skipped = 0
        self._rows: Counter[str] = Counter()
        self._first: dict[str, object] = {}
        self._last: dict[str, object] = {}

    def note(self, what: str, location: object, may_repeat: bool = False) -> None:
        """Count the row at `location`, once however many of its messages give cause."""
        self._rows[what] += may_repeat or self._last.get(what) != location
        self._first.setdefault(what, location)
        self._last[what] = location

    def skip(self, why: str, where: object) -> None:
        """Count a row that is left out."""
        self.skipped += 1
        self.note(f"skipped: {why}", where, may_repeat=True)

    def report(self) -> None:
        for what, rows in self._rows.items():
            notice(f"{count_of(rows, 'row')} {what}. The first is {self._first[what]}")

    def causes(self) -> str:
        return "; ".join(f"{first}: {what}" for what, first in self._first.items())
