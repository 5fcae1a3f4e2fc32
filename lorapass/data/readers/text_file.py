"""A text file as a stream of decoded lines, which knows the row that is being read."""

import codecs
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator

from lorapass.data.locations import RowLocation
from lorapass.data.values import (
    LONE_SURROGATE,
    MAX_IMAGE_BYTES,
    MAX_ROW_CHARACTERS,
    check_length,
    embedded_length,
)
from lorapass.errors import DataError

_HEAD_CHARACTERS = 1 << 20
_LINE = re.compile(r"(?=.)[^\r\n]*+\r?\n?", re.S)


class TextFile:
    """The lines of a file, with their own line ends. A reader calls `begin_row` between rows.

    `head` has the first lines, by which a format is told; they are still to be read. `chunks` has
    all lines, unchecked, and cuts one that is longer than any row may be.
    """

    def __init__(self, name: str, file: io.BufferedReader, encoding: str | None) -> None:
        self._expected = encoding or "UTF-8 or UTF-16"
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        # Bad bytes become surrogates, to be reported in their own row and not a block early.
        is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if is_wide else "surrogateescape"
        text = io.TextIOWrapper(file, encoding, errors, newline="")
        readline = functools.partial(_read_line, text)
        self.name, self.line = name, 0  # the line of the last piece that was taken
        self.head = readline(text.read(_HEAD_CHARACTERS)).lstrip("\ufeff")
        first_lines = (line.group() for line in _LINE.finditer(self.head))
        self.chunks: Iterator[str] = itertools.chain(first_lines, iter(readline, ""))
        self._begins_line = True
        self.begin_row(1)

    def begin_row(self, number: int) -> None:
        """What is taken from now on is the text of this row."""
        self.location = RowLocation(self.name, number, self.line + self._begins_line)
        self.row_text = io.StringIO(newline="")
        self._embedded = 0

    def lines(self, hint: str = "") -> Iterator[str]:
        """The remaining lines. `hint` ends the message for a row that is too long."""
        for line in self.chunks:
            # Files joined with `cat` have byte-order marks in the middle.
            yield self.take(line if self.row_text.tell() else line.lstrip("\ufeff"), hint)

    def skip(self, count: int) -> str:
        """Pass over so many lines, and return them."""
        return "".join(itertools.islice(self.lines(), count))

    def take(self, piece: str, hint: str = "") -> str:
        """Check a line, or a piece of one, and add it to the current row."""
        self.line += self._begins_line
        self._begins_line = piece.endswith(("\r", "\n"))
        self._embedded += embedded_length(piece)
        check_length(self.row_text.tell() + len(piece.rstrip("\r\n")), self._embedded, hint)
        if not piece.isascii() and (bad := LONE_SURROGATE.search(piece)):
            raise DataError(
                f"character {bad.start() + 1} is not valid {self._expected}. Save the file as "
                "UTF-8 text, or name its encoding: Excel on Windows often writes --encoding cp1252"
            )
        if "\0" in piece:
            raise DataError("it holds a NUL character: the file is no text, or was never finished")
        self.row_text.write(piece)
        return piece


def _read_line(text: io.TextIOWrapper, start: str = "") -> str:
    """`start` and the rest of its line, cut where that is longer than any row may be."""
    most = MAX_ROW_CHARACTERS + len("\ufeff\r\n")
    line = start + (part := text.readline(most))
    while len(part) == most and not part.endswith(("\r", "\n")):
        if len(line) - (embedded := embedded_length(line)) >= most or embedded > MAX_IMAGE_BYTES:
            break
        line += (part := text.readline(most))
    return line
