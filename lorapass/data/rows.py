"""The rows of files, folders or datasets that have something to train on."""

import functools
from collections.abc import Iterator
from pathlib import Path

from lorapass.chat.conversations import Conversation, Message, Row, is_trained
from lorapass.data.layouts.messages import Note
from lorapass.data.layouts.records import RecordReader
from lorapass.data.locations import RowLocation, Tally, within
from lorapass.data.options import DataOptions
from lorapass.data.readers import read_records
from lorapass.data.sources import Sources, data_files, is_pipe, paths_of
from lorapass.data.values import FileError, check_value
from lorapass.errors import DataError


def read_rows(
    sources: Sources, options: DataOptions | None = None, tally: Tally | None = None
) -> Iterator[tuple[RowLocation, Row]]:
    """Each row, in file order. The first broken one raises `DataError`; `tally` counts the rest."""
    for path in paths_of(sources):
        yield from _source_rows(path, options or DataOptions(), tally or Tally())


def check_rows(sources: Sources, options: DataOptions | None = None) -> None:
    """Refuse a broken file without a tokenizer. A pipe can be read only once, so it is left."""
    for _ in read_rows([path for path in paths_of(sources) if not is_pipe(path)], options):
        pass


def _source_rows(
    path: Path, options: DataOptions, tally: Tally
) -> Iterator[tuple[RowLocation, Row]]:
    reader, is_empty, skipped_before = RecordReader(options), True, tally.skipped
    for file in data_files(path, options):
        for location, value in read_records(file, options, reader.fields, tally):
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
                    is_empty = False
                    yield location, row if isinstance(row, str) else _without_blanks(row, note)
    if is_empty and tally.skipped > skipped_before:
        raise DataError(f"{path} has no row to train on. {tally.causes()}")
    if is_empty:
        raise DataError(f"{path} is empty: it has no rows")
    with within(path):
        reader.check_flags()


def _skip_reason(row: Row) -> str | None:
    """Why a row that is well formed has nothing to teach."""
    if isinstance(row, str):
        return None if row.strip() else "the text is empty"
    answers = [message for message in row.messages if message["role"] == "assistant"]
    if not answers:
        return "no assistant message"
    if not any(map(is_trained, answers)):
        return "no assistant message is marked for training"
    if all(_is_blank(answer) for answer in answers if is_trained(answer)):
        return "the answer is empty"
    others = [message for message in row.messages if message["role"] != "assistant"]
    return "the request is empty" if others and all(map(_is_blank, others)) else None


def _without_blanks(row: Conversation, note: Note) -> Conversation:
    """The row without an empty system prompt, and with empty answers left untrained."""
    messages = [m for m in row.messages if m["role"] != "system" or not _is_blank(m)]
    blank_answers = [m for m in messages if is_trained(m) and _is_blank(m)]
    for message in blank_answers:
        message["is_context"] = True
    if blank_answers:
        note("with an empty assistant turn, which is not trained")
    return row.with_messages(messages)


def _is_blank(message: Message) -> bool:
    return not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})
