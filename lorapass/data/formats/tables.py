"""Reads CSV and TSV as spreadsheets save them. The header is found by its column names."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass

from lorapass.data.fields import plain_name
from lorapass.data.formats.streams import Text
from lorapass.data.places import Place, Tally, count_of, within
from lorapass.data.row_limits import MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError
from lorapass.notices import notice

_SEPARATORS = ",\t;|"
_HEADER_LINES = 30
_FENCE = "```"


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]
    known_names: int
    is_spaced: bool  # a space follows each separator, so a quote may follow a space


def find_header(head: str, suffix: str, fields: Set[str]) -> Header | None:
    """The earliest line with the most names from `fields`, or else with the most cells."""
    separators = "\t" + _SEPARATORS if suffix in (".tsv", ".tab") else _SEPARATORS
    lines = head.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    candidates = []
    for (number, line), separator in itertools.product(enumerate(lines, 1), separators):
        if line.strip() and len(line) <= csv.field_size_limit():
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            known = len(fields & set(map(plain_name, names)))
            candidates.append(Header(number, separator, names, known, f"{separator} " in line))
    if any(header.known_names for header in candidates):
        return max(candidates, key=lambda h: (h.known_names, len(h.names) > 1, -h.line))
    return max(candidates, key=lambda h: (len(h.names) > 1, -h.line, len(h.names)), default=None)


def read_table(text: Text, header: Header, tally: Tally) -> Iterator[tuple[Place, dict[str, str]]]:
    """Each row by column name. Rows are numbered as a spreadsheet numbers them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    above = "".join(text.readline() for _ in range(header.line - 1))
    if above.strip():
        notice(f"{text.name}: the header is line {header.line}; the lines above it are not read")
    text.readline()
    lines = _Lines(text)
    for row in itertools.count(header.line + 1):
        first = lines.begin_row()
        place = Place(text.name, row, lines.first_number)
        if not first:
            return
        if _FENCE in above and first.strip() == _FENCE:
            continue
        cells = _cells(lines, header, place, tally)
        if [cell.strip() for cell in cells] == header.names:
            tally.skip("a repeat of the header", place)
        elif any(cell.strip() for cell in cells):
            with within(place):
                record = _record(cells, header)
            yield place, record


class _Lines:
    """The lines of one row at a time. Those after its first can be given back."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._given_back: deque[str] = deque()
        self.taken: list[str] = []
        self.first_number = 0

    def begin_row(self) -> str:
        self.taken = [self._next()]
        self.first_number = self._text.line - len(self._given_back)
        return self.taken[0]

    def of_row(self, place: Place) -> Iterator[str]:
        line, characters = self.taken[0], 0
        while line:
            characters += len(line)
            if characters - line.endswith("\n") > MAX_ROW_CHARACTERS:
                raise place.error(f"{TOO_LONG}. Is a quote left open?")
            yield line
            line = self._next()
            self.taken.append(line)

    def give_back(self) -> None:
        self._given_back.extendleft(reversed(self.taken[1:]))

    def _next(self) -> str:
        return self._given_back.popleft() if self._given_back else self._text.readline()


def _cells(lines: _Lines, header: Header, place: Place, tally: Tally) -> list[str]:
    reader = csv.reader(
        lines.of_row(place),
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    line = lines.taken[0].removesuffix("\n")
    is_one_column = len(header.names) == 1
    try:
        cells = next(reader)
        if not is_one_column or len(lines.taken) > 1 or not "".join(cells[1:]).strip():
            return cells
        literal = [line]
    except csv.Error as error:
        # Many programs write tab-separated text with no quoting at all.
        literal = line.split("\t")
        if header.separator != "\t" or len(literal) != len(header.names):
            raise place.error(
                f"a quote is left open, or one inside a quoted cell is not doubled ({error})"
            ) from None
    lines.give_back()
    tally.note("with bare quotes or separators, kept as text", place)
    return literal


def _record(cells: list[str], header: Header) -> dict[str, str]:
    names = header.names
    # An unnamed column at the end is what a trailing separator leaves; text in it is a spill.
    named = max((index for index, name in enumerate(names, 1) if name), default=0)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise DataError(
            f"it has {count_of(len(cells), 'cell')}, but the header in line {header.line} names "
            f"{named}. A cell that holds {header.separator!r} or a line break must be in quotes"
        )
    record: dict[str, str] = {}
    for name, cell in zip(names[:named], cells, strict=False):
        # Spaces around one line are padding; in several lines they may be indentation.
        value = cell if "\n" in cell else cell.strip(" ")
        if name and record.setdefault(name, value) != value:
            raise DataError(f"the column {name[:40]!r} appears twice, with different values")
    return record
