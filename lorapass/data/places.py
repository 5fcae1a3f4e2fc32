"""Where a row is in its file, and counts of what happened to rows."""

import bisect
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lorapass.errors import DataError
from lorapass.notices import notice


@dataclass(frozen=True)
class Place:
    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}" + (f" (line {self.line})" if self.line else "")

    def error(self, problem: object) -> DataError:
        return DataError(f"{self}: {problem}")


class Places:
    """A list of places that takes eight bytes for each."""

    def __init__(self) -> None:
        self._rows, self._lines = array("I"), array("I")
        self._files: list[tuple[int, str]] = []  # each with the index of its first place

    def append(self, place: Place) -> None:
        if not self._files or self._files[-1][1] != place.file:
            self._files.append((len(self._rows), place.file))
        self._rows.append(place.row)
        self._lines.append(place.line or 0)

    def __getitem__(self, index: int) -> Place:
        _, file = self._files[bisect.bisect(self._files, index, key=lambda each: each[0]) - 1]
        return Place(file, self._rows[index], self._lines[index] or None)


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
        self._first: dict[str, str] = {}
        self._last: dict[str, Place] = {}

    def note(self, what: str, place: Place) -> None:
        """Count the row at `place`, once however many of its messages give cause."""
        if self._last.get(what) != place:
            self._count(what, place)
            self._last[what] = place

    def skip(self, why: str, where: object) -> None:
        self.skipped += 1
        self._count(f"skipped: {why}", where)

    def report(self) -> None:
        for what, rows in self._rows.items():
            notice(f"{count_of(rows, 'row')} {what}. The first is {self._first[what]}")

    def causes(self) -> str:
        return "; ".join(f"{first}: {what}" for what, first in self._first.items())

    def _count(self, what: str, where: object) -> None:
        self._rows[what] += 1
        self._first.setdefault(what, str(where))


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
