"""Reads plain text: a row for each line, for each paragraph, or for the whole file."""

import re
from collections.abc import Iterator

from lorapass.data.formats.streams import Text
from lorapass.data.places import Place
from lorapass.data.row_limits import MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.notices import notice

_BLANK_LINES = re.compile(r"\n\s*\n")


def read_plain_text(text: Text, unit: str | None) -> Iterator[tuple[Place, dict[str, str]]]:
    if unit is None:
        # A single blank line is more often a slip in a list than the end of a paragraph.
        unit = "paragraph" if len(_BLANK_LINES.findall(text.head.strip())) > 1 else "line"
        notice(f"{text.name}: plain text, read as one row for each {unit}; see --text-rows")
    for row, (line, passage) in enumerate(_passages(text, unit), 1):
        yield Place(text.name, row, line), {"text": passage.strip("\n")}


def _passages(text: Text, unit: str) -> Iterator[tuple[int, str]]:
    lines: list[str] = []
    first = characters = rows = 0
    for line in text:
        if "\0" in line:
            raise text.place.error("it holds a NUL character, so the file is not plain text")
        if line.strip() or (lines and unit == "file"):
            if not lines:
                first, characters, rows = text.line, 0, rows + 1
            lines.append(line)
            characters += len(line)
            if characters - line.endswith("\n") > MAX_ROW_CHARACTERS:
                raise Place(text.name, rows, first).error(f"{TOO_LONG}; see --text-rows")
        if lines and (unit == "line" or (unit == "paragraph" and not line.strip())):
            yield first, "".join(lines)
            lines = []
    if lines:
        yield first, "".join(lines)
