"""Opens a file or a pipe, compressed or not, so that its beginning can be looked at first."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapass.data.encoding import LONE_SURROGATE, encoding_of
from lorapass.data.places import Place
from lorapass.data.row_limits import MAX_ROW_CHARACTERS, TOO_LONG
from lorapass.errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_HEAD_CHARACTERS = 1 << 16


def _open_zstandard(file: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
}


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed. A failure to read it becomes a `DataError`."""
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            head = file.peek(8)
            for magic, decompress in _DECOMPRESSORS.items():
                if head.startswith(magic):
                    file = stack.enter_context(decompress(file))
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"cannot read the data file {path}: {cause}") from None


def format_suffix(name: str) -> str:
    """`.jsonl` for `Rows.JSONL.gz`."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


class Text:
    """Decoded text with LF line ends. `head` is its beginning, and is still to be read."""

    def __init__(self, name: str, file: io.BufferedReader, encoding: str | None) -> None:
        self.name = name
        self.line = 0  # the number of lines that were read
        self._encoding = encoding or encoding_of(file.peek(4))
        # Bad bytes become surrogates, to be reported in their own row and not a block early.
        is_wide = "16" in self._encoding or "32" in self._encoding
        errors = "surrogatepass" if is_wide else "surrogateescape"
        self._file = io.TextIOWrapper(file, self._encoding, errors)
        with self._decoding():
            head = self._file.read(_HEAD_CHARACTERS)
            head += self._file.readline(MAX_ROW_CHARACTERS)
        self.head = head.removeprefix("\ufeff")
        self._unread = io.StringIO(self.head)

    def read(self, size: int) -> str:
        with self._decoding():
            return self._unread.read(size) or self._file.read(size)

    def readline(self) -> str:
        """The next line with its end, or nothing at the end of the file."""
        room = MAX_ROW_CHARACTERS + 1
        line = self._unread.readline(room)
        if not line.endswith("\n"):
            with self._decoding():
                line += self._file.readline(room - len(line))
        self.line += 1
        if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            raise self.place.error(TOO_LONG)
        if not line.isascii() and (problem := undecoded(line)):
            raise self.place.error(problem)
        # Files joined with `cat` carry byte-order marks in the middle.
        return line.lstrip("\ufeff")

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    @property
    def place(self) -> Place:
        """That of the last line read, where each line is a row."""
        return Place(self.name, self.line, self.line)

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise DataError(f"{self.name} is cut short, or is not {self._encoding}") from None


def undecoded(text: str) -> str | None:
    """What to say if `text` came from bytes that its encoding does not have."""
    if bad := LONE_SURROGATE.search(text):
        return (
            f"character {bad.start() + 1} is not valid UTF-8 or UTF-16. Save the file as UTF-8 "
            "text, or name its encoding: Excel on Windows often writes --encoding cp1252"
        )
    return None
