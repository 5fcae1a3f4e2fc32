"""Reads Parquet and Arrow a few rows at a time. Importing this module imports pyarrow."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from lorapass.data.places import Place, within
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG, check_value
from lorapass.errors import DataError

_ROWS_AT_ONCE = 64
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# A row with more bytes is over the limit whatever it holds, and is refused before it is copied.
_MAX_ROW_BYTES = 16 * MAX_ROW_CHARACTERS


def read_columnar(name: str, file: io.BufferedReader) -> Iterator[tuple[Place, dict[str, Any]]]:
    row = 1
    try:
        for batch in _batches(file):
            # Times are never trained on, and Python cannot represent all of them.
            kept = [i for i, f in enumerate(batch.schema) if not pyarrow.types.is_temporal(f.type)]
            readable = batch.select(kept)
            is_small = readable.nbytes <= _MAX_ROW_BYTES
            for index in range(len(readable)):
                place = Place(name, row)
                with within(place):
                    record = _record(readable.slice(index, 1), is_small)
                yield place, record
                row += 1
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise Place(name, row).error(f"damaged, or not Parquet or Arrow: {cause}") from None


def _batches(file: io.BufferedReader) -> Iterator[Any]:
    head = file.peek(8)
    with _seekable(file) as source:
        if head.startswith(b"PAR1"):
            _refuse_joined(source, b"\0PAR1PAR1\x15")
            parquet = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            yield from parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        elif head.startswith(b"ARROW1"):
            _refuse_joined(source, b"\0ARROW1ARROW1\0")
            arrow = pyarrow.ipc.open_file(source)
            yield from map(arrow.get_batch, range(arrow.num_record_batches))
        else:
            while source.peek(1):
                yield from pyarrow.ipc.open_stream(source)
                source.seek(-len(_END_OF_STREAM), io.SEEK_CUR)
                if source.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
                    raise OSError("the stream was cut short or never finished")


def _refuse_joined(file: Any, seam: bytes) -> None:
    """The index at the end would give one of the joined files' rows, and no error."""
    tail = b""
    while block := file.read(1 << 20):
        if seam in tail + block:
            raise OSError("several files were joined into one. Give each as --data")
        tail = block[-len(seam) :]


@contextlib.contextmanager
def _seekable(file: io.BufferedReader) -> Iterator[Any]:
    """A pipe or a compressed file is copied, as these formats are not read in order."""
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _record(row: Any, is_small: bool) -> dict[str, Any]:
    if not is_small and row.nbytes > _MAX_ROW_BYTES:
        raise DataError(TOO_LONG)
    (record,) = row.to_pylist(maps_as_pydicts="strict")
    check_value(record)
    return {name: _without_nulls(value) for name, value in record.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow pads each object with the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
