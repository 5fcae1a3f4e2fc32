"""Reads CSV and TSV as spreadsheets save them. The header is found by its column names."""

import csv
import itertools
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from lorapass.data.fields import listed, plain_name
from lorapass.data.formats.streams import LINE_END, Text
from lorapass.data.places import Place, Tally, count_of, within
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG, object_of
from lorapass.errors import DataError
from lorapass.notices import notice

_SEPARATORS = ",\t;|"
_HEADER_LINES = 30
_SAMPLE = 1 << 16
_DOUBLED_QUOTE = re.compile(r'(?:^|[\t\n])"[^"\t\n]*+""')
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\r\n]*+)[\t\r\n])*+')


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    known_names: int


def find_header(head: str, suffix: str, fields: Set[str]) -> Header | None:
    """The earliest line with two names from `fields`, or else one, or else with several cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = "\t" + _SEPARATORS if suffix in (".tsv", ".tab") else _SEPARATORS
    lines = LINE_END.split(head, _HEADER_LINES)[:_HEADER_LINES]
    found = []
    for (number, line), separator in itertools.product(enumerate(lines, 1), separators):
        if line.strip():
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            known = len(fields & set(map(plain_name, cells)))
            found.append(Header(number, separator, [cell.strip() for cell in cells], known))
    if any(header.known_names for header in found):
        return max(found, key=lambda h: (min(h.known_names, 2), len(h.names) > 1, -h.line))
    return max(found, key=lambda h: (len(h.names) > 1, -h.line, len(h.names)), default=None)


def read_table(
    text: Text, header: Header, fields: Set[str], tally: Tally
) -> Iterator[tuple[Place, dict[str, str]]]:
    """Each row by column name. Rows are numbered as a spreadsheet numbers them."""
    with within(Place(text.name, header.line, header.line)):
        *above, heading = (text.readline() for _ in range(header.line))
    if "".join(above).strip():
        notice(f"{text.name}: the header is line {header.line}; the lines above it are not read")
    names, separator = header.names, header.separator
    # Many programs write TSV with no quoting, which shows only from the first quote on.
    quoting = None if separator == "\t" and '"' not in heading else "quoted"
    for row in itertools.count(header.line + 1):
        with within(place := Place(text.name, row, text.line)):
            # Files joined with `cat` have byte-order marks in the middle.
            if not (line := text.readline().lstrip("\ufeff")):
                return
            if quoting is None and '"' in line:
                quoting = _quoting(line, text, len(names))
            if quoting == "bare":
                cells = [cell.strip(" ") for cell in line.rstrip("\r\n").split("\t")]
            else:
                is_spaced = f"{separator} " in heading
                cells = _cells(line, text, separator, is_spaced, len(names), quoting == "unclear")
            if _is_header(cells, names, fields):
                tally.skip("a repeat of the header", place)
                names = cells
                continue
            if not "".join(cells).strip() or (above and line.strip() == "```"):
                continue
            record = _record(cells, names, header)
        if quoting == "bare" and '"' in line:
            tally.note("with bare quotes, kept as text", place)
        yield place, record


def _quoting(line: str, text: Text, width: int) -> str:
    """Whether the quotes of tab-separated text are bare, quoted or unclear, from `line` on."""
    following = text.ahead(_SAMPLE)
    lines = LINE_END.split(line + following)
    if len(following) == _SAMPLE:
        lines.pop()  # The sample may have cut it short.
    sample = "\n".join(lines) + "\n"
    if _DOUBLED_QUOTE.search(sample):
        return "quoted"
    return "bare" if _are_rows(lines, width) and not _QUOTED_TSV.fullmatch(sample) else "unclear"


def _are_rows(lines: list[str], width: int) -> bool:
    """A line that begins with a tab is more likely indented text in a cell."""
    return all(len(each.lstrip("\t").split("\t")) >= width for each in lines if each.strip())


def _cells(
    first: str, text: Text, separator: str, is_spaced: bool, width: int, is_unclear: bool
) -> list[str]:
    taken = [first]

    def lines() -> Iterator[str]:
        characters = 0
        while line := taken[-1]:
            if (characters := characters + len(line)) > MAX_ROW_CHARACTERS + len("\r\n"):
                raise DataError(f"{TOO_LONG}. Is a quote left open?")
            yield line
            taken.append(text.readline())

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        raise DataError(
            f"a quote is left open, or one inside a quoted cell is not doubled ({error})"
        ) from None
    if width == len(taken) == 1 and "".join(cells[1:]).strip():
        return [first.strip(" \r\n")]
    if is_unclear and width > 1 and len(taken) > 1 and _are_rows(taken, width):
        raise DataError(
            f"it is ambiguous whether a quoted cell spans {len(taken)} lines, or each is a row "
            "and the quotes are text: save the file as CSV or JSON Lines"
        )
    source = "".join(taken)
    # Spaces around a cell are padding, unless they are inside its quotes.
    return [c if '"' + c.replace('"', '""') + '"' in source else c.strip(" ") for c in cells]


def _is_header(cells: list[str], names: list[str], fields: Set[str]) -> bool:
    """Whether another file was joined on here. Its columns may be in another order."""
    if max(map(len, cells), default=0) > 100:
        return False
    new, old = ({plain_name(name) for name in each} - {""} for each in (cells, names))
    is_reordered = len(old) > 1 and (new == old or (len(old & fields) > 1 and old & fields <= new))
    if is_reordered or list(map(str.strip, cells)) == names:
        return True
    if sum(len(name) > 1 for name in new & fields) > 1 and all(map(str.isidentifier, new)):
        raise DataError(f"{listed(cells)} looks like another file's header: give each as --data")
    return False


def _record(cells: list[str], names: list[str], header: Header) -> dict[str, str]:
    # An unnamed column at the end is what a trailing separator leaves; text in it is a spill.
    named = max((index for index, name in enumerate(names, 1) if name), default=0)
    if len(cells) < named or "".join(cells[named:]).strip():
        raise DataError(
            f"it has {count_of(len(cells), 'cell')}, but the header in line {header.line} names "
            f"{named}. A cell that holds {header.separator!r} or a line break must be in quotes"
        )
    return object_of([(name, cell) for name, cell in zip(names, cells, strict=False) if name])
