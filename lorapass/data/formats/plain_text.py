"""Reads plain text: a row for each line, for each paragraph, or for the whole file."""

import re
from collections.abc import Iterator

from lorapass.data.formats.streams import LINE_END, Text
from lorapass.data.places import Place, within
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError
from lorapass.notices import notice


def read_plain_text(text: Text, unit: str | None) -> Iterator[tuple[Place, dict[str, str]]]:
    if unit is None:
        # A single blank line is more often a slip in a list than the end of a paragraph.
        breaks = re.findall(r"\n\s*\n", LINE_END.sub("\n", text.ahead().strip()))
        unit = "paragraph" if len(breaks) > 1 else "line"
        notice(f"{text.name}: plain text, read as one row for each {unit}; see --text-rows")
    row = 1
    while text.ahead(1):
        with within(place := Place(text.name, row, text.line)):
            passage = _line(text)
            if not passage.strip():
                continue
            while unit != "line" and text.ahead(1):
                if not (line := _line(text)).strip() and unit == "paragraph":
                    break
                passage += "\n" + line
                if len(passage) > MAX_ROW_CHARACTERS:
                    raise DataError(f"{TOO_LONG}; see --text-rows")
        yield place, {"text": passage.strip("\n")}
        row += 1


def _line(text: Text) -> str:
    return text.readline().rstrip("\r\n").lstrip("\ufeff")
