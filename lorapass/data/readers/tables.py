"""Reads CSV and TSV as spreadsheets save them. The header is found by its column names."""

import csv
import itertools
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from lorapass.data.locations import Tally, count_of
from lorapass.data.readers.text_file import LINE_END, Text
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG, listed, object_of, plain_name
from lorapass.errors import DataError
from lorapass.notices import notice

_HEADER_LINES = 30
_DOUBLED_QUOTE = re.compile(r'(?:^|[\t\n])"[^"\t\n]*+""')
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\r\n]*+)[\t\r\n])*+')


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    known_names: int


def find_header(head: str, suffix: str, fields: Set[str]) -> Header:
    """The earliest line with two names from `fields`, or else one, or else with several cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = enumerate(LINE_END.split(head)[:_HEADER_LINES], 1)
    separators = "\t,;|" if suffix in (".tsv", ".tab") else ",\t;|"
    found = []
    for (number, line), separator in itertools.product(lines, separators):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        known = len(fields & set(map(plain_name, cells)))
        found.append(Header(number, separator, [cell.strip() for cell in cells], known))
    return max(found, key=lambda h: (min(h.known_names, 2), min(len(h.names), 2), -h.line))


def read_table(
    text: Text, header: Header, fields: Set[str], tally: Tally
) -> Iterator[dict[str, str]]:
    """Each row by column name. Rows are numbered as a spreadsheet numbers them."""
    *above, heading = (text.readline() for _ in range(header.line))
    if "".join(above).strip():
        notice(f"{text.name}: the header is line {header.line}; the lines above it are not read")
    # Many programs write TSV with no quoting, which shows only from the first quote on.
    quoting = None if header.separator == "\t" and '"' not in heading else "quoted"
    is_spaced = f"{header.separator} " in heading
    for row in itertools.count(header.line + 1):
        text.begin_row(row)
        # Files joined with `cat` have byte-order marks in the middle.
        if not (line := text.readline().lstrip("\ufeff")):
            return
        if quoting is None and '"' in line:
            quoting = _quoting(line + text.ahead(), len(header.names))
        if quoting == "bare":
            cells = [cell.strip(" ") for cell in line.rstrip("\r\n").split("\t")]
        else:
            cells = _cells(line, text, header, is_spaced, quoting == "unclear")
        if quoting == "bare" and '"' in line:
            tally.note("with bare quotes, kept as text", text.location)
        if _is_header(cells, header.names, fields):
            tally.skip("a repeat of the header", text.location)
            header = header._replace(names=cells)
        elif "".join(cells).strip() and not (above and line.strip() == "```"):
            yield _record(cells, header)


def _quoting(sample: str, width: int) -> str:
    """Whether the quotes of tab-separated text are bare, quoted or unclear."""
    lines = LINE_END.split(sample)
    if len(sample) > 1 << 16 and len(lines) > 1:
        lines.pop()  # The sample may have cut it short.
    if _DOUBLED_QUOTE.search(sample := "\n".join(lines) + "\n"):
        return "quoted"
    return "bare" if _are_rows(lines, width) and not _QUOTED_TSV.fullmatch(sample) else "unclear"


def _are_rows(lines: list[str], width: int) -> bool:
    """A line that begins with a tab is more likely indented text in a cell."""
    return all(len(each.lstrip("\t").split("\t")) >= width for each in lines if each.strip())


def _cells(first: str, text: Text, header: Header, is_spaced: bool, is_unclear: bool) -> list[str]:
    taken, begin, width = [first], text.taken - len(first), len(header.names)

    def lines() -> Iterator[str]:
        while taken[-1]:
            if text.taken - begin > MAX_ROW_CHARACTERS + len("\r\n"):
                raise DataError(f"{TOO_LONG}. Is a quote left open?")
            yield taken[-1]
            taken.append(text.readline())

    rows = csv.reader(lines(), delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    try:
        cells = next(rows)
    except csv.Error as error:
        raise DataError(
            f"a quote is left open, or one in a cell is not doubled ({error})"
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


def _record(cells: list[str], header: Header) -> dict[str, str]:
    # An unnamed column at the end is what a trailing separator leaves; text in it is a spill.
    named = max((index for index, name in enumerate(header.names, 1) if name), default=0)
    if len(cells) < named or "".join(cells[named:]).strip():
        raise DataError(
            f"it has {count_of(len(cells), 'cell')}, but the header in line {header.line} names "
            f"{named}. A cell that holds {header.separator!r} or a line break must be in quotes"
        )
    return object_of([pair for pair in zip(header.names, cells, strict=False) if pair[0]])
