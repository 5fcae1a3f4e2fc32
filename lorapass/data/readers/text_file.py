"""A file's bytes, decompressed, and its text, decoded, as streams that can be looked into."""

import bz2
import contextlib
import io
import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapass.data.locations import RowLocation
from lorapass.data.values import LONE_SURROGATE, MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError

LINE_END = re.compile(r"\r\n?|\n")
_LINE = re.compile(r"[^\r\n]*+\r?\n?")
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_AHEAD = MAX_ROW_CHARACTERS + 100


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content. A failure to read it becomes a `DataError`."""
    from xopen import xopen

    try:
        # Opened by its number, a file has no suffix for xopen to trust above its content.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            content: Any = xopen(file, "rb", threads=0)
            if isinstance(content, bz2.BZ2File | lzma.LZMAFile):
                # These take a damaged later stream for the end, and have no public switch.
                vars(content)["_buffer"].raw._trailing_error = ()
            yield content
    except DataError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"cannot read the data file {path}: {cause}") from None


def format_suffix(name: str) -> str:
    """`.jsonl` for `Rows.JSONL.gz`."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix


class Text:
    """Decoded text with its own line ends. The longest allowed row fits in `buffer[at:]`."""

    def __init__(self, name: str, file: io.BufferedReader, encoding: str | None) -> None:
        self.name, self.buffer, self.at = name, "", 0
        self.taken, self.line = 0, 1  # before the next character, and its line
        self.location = RowLocation(name, 1, 1)  # of the row that is being read
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        # Bad bytes become surrogates, to be reported in their own row and not a block early.
        errors = "surrogatepass" if "16" in encoding or "32" in encoding else "surrogateescape"
        self._file = io.TextIOWrapper(file, encoding, errors, newline="")
        self.take(0)
        self.take(self.ahead(1) == "\ufeff")

    def begin_row(self, number: int) -> None:
        self.location = RowLocation(self.name, number, self.line)

    def ahead(self, count: int = 1 << 16) -> str:
        """The next characters, which stay to be taken."""
        return self.buffer[self.at : self.at + count]

    def match(self, pattern: re.Pattern[str]) -> str:
        """What `pattern` matches next, which stays to be taken."""
        return match.group() if (match := pattern.match(self.buffer, self.at)) else ""

    def take(self, count: int) -> str:
        if len((taken := self.ahead(count)).rstrip("\r\n")) > MAX_ROW_CHARACTERS:
            raise DataError(TOO_LONG)
        if not taken.isascii() and (bad := LONE_SURROGATE.search(taken)):
            raise DataError(
                f"character {bad.start() + 1} is not valid UTF-8 or UTF-16. Save the file as UTF-8 "
                "text, or name its encoding: Excel on Windows often writes --encoding cp1252"
            )
        self.at, self.taken = self.at + count, self.taken + count
        self.line += taken.count("\n") + taken.count("\r") - taken.count("\r\n")
        if len(self.buffer) - self.at < _AHEAD and (more := self._file.read(_AHEAD)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return taken

    def readline(self) -> str:
        """The next line with its end, or nothing at the end of the file."""
        if "\0" in (line := self.take(len(self.match(_LINE)))):
            raise DataError("it holds a NUL character: the file is no text, or was never finished")
        return line
