"""A file's bytes, decompressed, and its text, decoded, as streams that can be looked into."""

import bz2
import contextlib
import io
import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lorapass.data.values import LONE_SURROGATE, MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")
LINE_END = re.compile(r"\r\n?|\n")
_BLOCK = 1 << 16
_DECOMPRESSORS: dict[type, Any] = {
    bz2.BZ2File: bz2.BZ2Decompressor,
    lzma.LZMAFile: lzma.LZMADecompressor,
}


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's content. A failure to read it becomes a `DataError`."""
    from xopen import xopen

    try:
        # Opened by its number, a file has no suffix for xopen to trust above its content.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            content: Any = xopen(file, "rb", threads=0)
            yield file if content is file else io.BufferedReader(_Decompressed(file, content))
    except OSError as error:
        raise DataError(f"cannot read the data file {path}: {error.strerror or error}") from None


def format_suffix(name: str) -> str:
    """`.jsonl` for `Rows.JSONL.gz`."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


class _Decompressed(io.RawIOBase):
    """Fails on any damage. Python's bz2 and xz files would take a damaged stream for the end."""

    def __init__(self, file: IO[bytes], content: IO[bytes]) -> None:
        kind = _DECOMPRESSORS.get(type(content))
        self._blocks = _streams(file, kind) if kind else iter(lambda: content.read(_BLOCK), b"")
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            if not (count := self._block.readinto(buffer)):
                self._block = io.BytesIO(next(filter(None, self._blocks), b""))
        except Exception as error:  # Each codec has errors of its own.
            raise OSError(f"it is damaged or cut short ({error})") from None
        return count or self._block.readinto(buffer)


def _streams(file: IO[bytes], kind: Any) -> Iterator[bytes]:
    packed = b""
    while packed := packed or file.read(_BLOCK):
        if packed := packed.lstrip(b"\0"):  # Streams may be padded.
            stream = kind()
            yield stream.decompress(packed, _BLOCK)
            while not stream.eof:
                if not (packed := file.read(_BLOCK * stream.needs_input)) and stream.needs_input:
                    raise EOFError("a stream has no end")
                yield stream.decompress(packed, _BLOCK)
            packed = stream.unused_data


class Text:
    """Decoded text with its own line ends. `buffer[at:]` is what has been read but not taken."""

    def __init__(self, name: str, file: io.BufferedReader, encoding: str | None) -> None:
        self.name, self.buffer, self.at = name, "", 0
        self.taken, self.line = 0, 1  # before the next character, and its line
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        # Bad bytes become surrogates, to be reported in their own row and not a block early.
        errors = "surrogatepass" if "16" in encoding or "32" in encoding else "surrogateescape"
        self._file = io.TextIOWrapper(file, encoding, errors, newline="")
        self.take(self.ahead().startswith("\ufeff"))

    def extend(self) -> bool:
        """Read on, if there is more. Doubling keeps the repeated parsing of a long row linear."""
        try:
            more = self._file.read(max(_BLOCK, len(self.buffer) - self.at))
            more += self._file.read(more.endswith("\r"))
        except UnicodeError:
            raise DataError(f"{self.name} is cut short, or is not {self._file.encoding}") from None
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def ahead(self, count: int = _BLOCK) -> str:
        """The next characters, which stay to be taken."""
        while len(self.buffer) - self.at < count and self.extend():
            pass
        return self.buffer[self.at : self.at + count]

    def take(self, count: int) -> str:
        taken = self.buffer[self.at : self.at + count]
        if count > MAX_ROW_CHARACTERS and len(taken.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
            raise DataError(TOO_LONG)
        if not taken.isascii() and (bad := LONE_SURROGATE.search(taken)):
            raise DataError(
                f"character {bad.start() + 1} is not valid UTF-8 or UTF-16. Save the file as UTF-8 "
                "text, or name its encoding: Excel on Windows often writes --encoding cp1252"
            )
        self.at, self.taken = self.at + len(taken), self.taken + len(taken)
        self.line += taken.count("\n") + taken.count("\r") - taken.count("\r\n")
        return taken

    def readline(self) -> str:
        """The next line with its end, or nothing at the end of the file."""
        while not (end := LINE_END.search(self.buffer, self.at)):
            if len(self.buffer) - self.at > MAX_ROW_CHARACTERS or not self.extend():
                break
        line = self.take((end.end() if end else len(self.buffer)) - self.at)
        if "\0" in line:
            raise DataError("it holds a NUL character: the file is no text, or was never finished")
        return line
