"""Reads plain text: a row for each line, for each paragraph, or for the whole file."""

import re
from collections.abc import Iterator

from lorapass.data.readers.text_file import LINE_END, Text
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError
from lorapass.notices import notice


def read_plain_text(text: Text, unit: str | None) -> Iterator[dict[str, str]]:
    if unit is None:
        # A single blank line is more often a slip in a list than the end of a paragraph.
        breaks = re.findall(r"\n\s*\n", LINE_END.sub("\n", text.ahead().strip()))
        unit = "paragraph" if len(breaks) > 1 else "line"
        notice(f"{text.name}: plain text, read as one row for each {unit}; see --text-rows")
    lines = (line.rstrip("\r\n").lstrip("\ufeff") for line in iter(text.readline, ""))
    for passage in lines:
        if passage.strip():
            for line in lines if unit != "line" else ():
                if unit == "paragraph" and not line.strip():
                    break
                passage += "\n" + line
                if len(passage) > MAX_ROW_CHARACTERS:
                    raise DataError(f"{TOO_LONG}; see --text-rows")
            yield {"text": passage.strip("\n")}
        text.begin_row(text.location.row + bool(passage.strip()))
