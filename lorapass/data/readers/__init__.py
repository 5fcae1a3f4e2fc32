"""Opens a data file, tells its format by its first bytes, suffix and first lines, and reads it."""

import bz2
import contextlib
import lzma
from collections.abc import Generator, Iterable, Iterator, Set
from pathlib import Path
from typing import Any

from lorapass.data.locations import RowLocation, Tally
from lorapass.data.options import DataOptions
from lorapass.data.readers.json_files import OPENS_AS_JSON, read_json
from lorapass.data.readers.pipes import opened
from lorapass.data.readers.plain_text import read_plain_text
from lorapass.data.readers.tables import find_header, read_table
from lorapass.data.readers.text_file import TextFile
from lorapass.errors import DataError
from lorapass.notices import notice

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".tab")  # text with rows and fields
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
TEXT_SUFFIXES = (".txt", ".text", ".md")

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_COLUMNAR_OPENINGS = (b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")
_UNREAD_OPENINGS = {
    b"PK\x03\x04": "a zip archive or an Office file: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file: save it as CSV",
    b"%PDF-": "a PDF: save its text",
    b"version https://git-lfs": "a Git LFS pointer, whose file was not fetched: run `git lfs pull`",
}


def format_suffix(name: str) -> str:
    """The suffix that names a file's format: `.jsonl` for `Rows.JSONL.gz`."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix


def read_records(
    path: Path, options: DataOptions, fields: Set[str], tally: Tally, will_be_reopened: bool = False
) -> Generator[tuple[RowLocation, Any], None, None]:
    """Each row of one file as it is stored. `fields` are the names that a row may have."""
    suffix = format_suffix(path.name)
    with _decompressed(path, will_be_reopened) as file:
        head = file.peek(32)
        for opening, meaning in _UNREAD_OPENINGS.items():
            if head.startswith(opening):
                raise DataError(f"{path} is {meaning}")
        if head.startswith(_COLUMNAR_OPENINGS) or (head and suffix in COLUMNAR_SUFFIXES):
            from lorapass.data.readers.columnar import read_columnar

            yield from read_columnar(str(path), file)
        else:
            text = TextFile(str(path), file, options.encoding)
            try:
                for value in _text_values(text, suffix, options, fields, tally):
                    yield text.location, value
            except DataError as error:
                raise text.location.error(error) from None


@contextlib.contextmanager
def _decompressed(path: Path, will_be_reopened: bool) -> Iterator[Any]:
    """The file's bytes. A failure to read them becomes a `DataError`."""
    from xopen import xopen

    try:
        with opened(path, will_be_reopened) as file:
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


def _text_values(
    text: TextFile, suffix: str, options: DataOptions, fields: Set[str], tally: Tally
) -> Iterable[Any]:
    has_fields, head = suffix in RECORD_SUFFIXES, text.head
    if options.text_rows and has_fields:
        notice(f"{text.name} is not plain text, so --text-rows does not apply to it")
    elif options.text_rows or not head.strip():
        return read_plain_text(text, options.text_rows or "line")
    if suffix in JSON_SUFFIXES or OPENS_AS_JSON.match(head):
        return read_json(text, fields, options.held_out and options.eval_split != "train")
    header = find_header(head, suffix, fields)
    # Excel gives its tab-separated files the suffix .txt.
    if has_fields or (header.known_names > 1 and suffix != ".md"):
        return read_table(text, header, fields, tally)
    if suffix in (*TEXT_SUFFIXES, "") and not head.lstrip().startswith(("[[", "{")):
        return read_plain_text(text, None)
    raise DataError(
        "the format is unclear: it is not JSON rows, Parquet, Arrow or a table with known "
        "columns. To train on it as plain text, give --text-rows"
    )
