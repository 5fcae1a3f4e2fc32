"""The rows of files, folders or datasets that have something to train on."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from lorapass.chat.conversations import Conversation, is_trained, system_prompt_of
from lorapass.data.layouts.detect import known_fields
from lorapass.data.layouts.kinds import READERS, detect_kind
from lorapass.data.layouts.messages import Note, is_empty
from lorapass.data.locations import RowLocation, Tally, within
from lorapass.data.named_columns import options_by_source
from lorapass.data.options import DataOptions
from lorapass.data.readers import read_records
from lorapass.data.readers.pipes import is_pipe
from lorapass.data.row_kinds import DataRow, LabelledAnswer, Pair, RowKind, images_of, parts_of
from lorapass.data.sources import SomeRows, Sources, data_files, paths_of
from lorapass.data.values import FileError, check_value
from lorapass.errors import DataError

AnyRow = TypeVar("AnyRow", bound=DataRow)


def read_rows(
    sources: Sources, options: DataOptions | None = None, tally: Tally | None = None
) -> Iterator[tuple[RowLocation, DataRow]]:
    """Each row, in file order. The first broken one raises `DataError`; `tally` counts the rest."""
    if tally is None or (isinstance(sources, SomeRows) and sources.is_held_out):
        tally = Tally()  # The training side of a split counts what the sources lose.
    each = options_by_source(paths_of(sources), options or DataOptions())
    rows = (row for path, own in each for row in _source_rows(path, own, tally))
    yield from itertools.compress(rows, sources.chosen) if isinstance(sources, SomeRows) else rows


def check_rows(sources: Sources, options: DataOptions | None = None) -> None:
    """Refuse a broken file without a tokenizer. A pipe can be read only once, so it is left."""
    for path, own in options_by_source(paths_of(sources), options or DataOptions()):
        for _ in () if is_pipe(path) else read_rows(path, own):
            pass


def has_images(sources: Sources, options: DataOptions) -> bool:
    """Whether any row has an image. A pipe can still be read afterwards."""
    each = options_by_source(paths_of(sources), options)
    rows = (_source_rows(path, own, Tally(), will_be_reopened=True) for path, own in each)
    return any(images_of(row) for _, row in itertools.chain.from_iterable(rows))


def kind_of(sources: Sources, options: DataOptions) -> RowKind:
    """What the first source holds."""
    path, options = options_by_source(paths_of(sources), options)[0]
    with contextlib.closing(_values(path, options)) as values:
        return detect_kind(values, options)


def has_held_out_split(file: Path, options: DataOptions) -> bool:
    """Whether one file has other rows to evaluate on than to train on, as a JSON object may."""

    def first_record(held_out: bool) -> str:
        own = dataclasses.replace(options, held_out=held_out)
        records = read_records(file, own, known_fields(own), Tally(), will_be_reopened=True)
        with contextlib.closing(records):
            return repr(next(records, None))

    return first_record(held_out=False) != first_record(held_out=True)


class SharedSystemPrompt:
    """Finds the system prompt that all rows have, if there is one."""

    def __init__(self) -> None:
        self._found: set[str | None] = set()

    def watching(
        self, rows: Iterable[tuple[RowLocation, AnyRow]]
    ) -> Iterator[tuple[RowLocation, AnyRow]]:
        for location, row in rows:
            if len(self._found) < 2:
                self._found.update(system_prompt_of(part) for part, _ in parts_of(row))
            yield location, row

    @property
    def text(self) -> str | None:
        return next(iter(self._found)) if len(self._found) == 1 else None


def _values(path: Path, options: DataOptions) -> Generator[Any, None, None]:
    for file in data_files(path, options):
        records = read_records(file, options, known_fields(options), Tally(), will_be_reopened=True)
        for location, value in records:
            with within(location):
                check_value(value)
            yield value


def _source_rows(
    path: Path, options: DataOptions, tally: Tally, will_be_reopened: bool = False
) -> Iterator[tuple[RowLocation, DataRow]]:
    reader, has_none, skipped_before = READERS[options.kind](options), True, tally.skipped
    for file in data_files(path, options):
        reader.folder = _folder_of_images(path, file)
        for location, value in read_records(file, options, reader.fields, tally, will_be_reopened):
            with within(location):
                check_value(value)
            note = functools.partial(tally.note, location=location)
            try:
                rows = reader.read(value, location, note)
            except DataError as error:
                if not options.skip_broken_rows or isinstance(error, FileError):
                    raise location.error(error) from None
                tally.skip("broken", f"{location}: {error}")
                continue
            if not rows:
                tally.skip("its weight is 0", location)
            for row in rows:
                if reason := _skip_reason(row):
                    tally.skip(reason, location)
                else:
                    has_none = False
                    yield location, _without_blanks(row, note)
    if has_none and tally.skipped > skipped_before:
        raise DataError(f"{path} has no row to train on. {tally.causes()}")
    if has_none:
        raise DataError(f"{path} is empty: it has no rows")
    with within(path):
        reader.check_flags()


def _folder_of_images(source: Path, file: Path) -> Path | None:
    if not source.exists():  # It is on the hub.
        return None
    return Path() if is_pipe(file) else file.parent


def _skip_reason(row: DataRow) -> str | None:
    """Why a row that is well formed has nothing to teach."""
    if isinstance(row, str):
        return None if row.strip() else "the text is empty"
    if isinstance(row, Pair) and row.chosen == row.rejected:
        return "its two answers are the same"
    if isinstance(row, Pair | LabelledAnswer):
        return next(filter(None, (_skip_reason(part) for part, _ in parts_of(row))), None)
    if not isinstance(row, Conversation):
        return None
    answers = [message for message in row.messages if message["role"] == "assistant"]
    if not answers:
        return "no assistant message"
    if not any(map(is_trained, answers)):
        return "no assistant message is marked for training"
    if all(is_empty(answer) for answer in answers if is_trained(answer)):
        return "the answer is empty"
    others = [message for message in row.messages if message["role"] != "assistant"]
    return "the request is empty" if others and all(map(is_empty, others)) else None


def _without_blanks(row: Any, note: Note) -> Any:
    """The row without an empty system prompt, and with empty answers left untrained."""
    if isinstance(row, Pair):
        return Pair(_without_blanks(row.chosen, note), _without_blanks(row.rejected, note))
    if isinstance(row, LabelledAnswer):
        return LabelledAnswer(_without_blanks(row.answer, note), row.is_desirable)
    if not isinstance(row, Conversation):
        return row
    messages = [m for m in row.messages if m["role"] != "system" or not is_empty(m)]
    blank_answers = [m for m in messages if is_trained(m) and is_empty(m)]
    for message in blank_answers:
        message["is_context"] = True
    if blank_answers:
        note("with an empty assistant turn, which is not trained")
    return row.with_messages(messages)
