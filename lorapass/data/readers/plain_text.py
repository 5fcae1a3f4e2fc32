"""Reads plain text: a row for each line, for each paragraph, or for the whole file."""

import itertools
import re
from collections.abc import Iterator

from lorapass.data.readers.text_file import TextFile
from lorapass.notices import notice


def read_plain_text(text: TextFile, unit: str | None) -> Iterator[dict[str, str]]:
    """Each `unit` of the file as a record. Without one, the file's beginning decides."""
    if unit is None:
        # A single blank line is more often a slip in a list than the end of a paragraph.
        breaks = re.findall(r"\n\s*\n", re.sub(r"\r\n?", "\n", text.head[: 1 << 16].strip()))
        unit = "paragraph" if len(breaks) > 1 else "line"
        notice(f"{text.name}: plain text, read as one row for each {unit}; see --text-rows")
    lines = (line.rstrip("\r\n").lstrip("\ufeff") for line in text.lines("; see --text-rows"))
    for first in lines:
        if first.strip():
            rest = {"line": (), "paragraph": itertools.takewhile(str.strip, lines), "file": lines}
            yield {"text": "\n".join([first, *rest[unit]]).strip("\n")}
        text.begin_row(text.location.row + bool(first.strip()))
