"""Recognises the layout of each record, and turns it into a conversation or a text."""

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from lorapass.data.jsonl import LONE_SURROGATE, json_kind, read_records, row_error
from lorapass.data.options import DataOptions
from lorapass.errors import DataError, did_you_mean

MAX_MESSAGES = 1000
ROLES = ("system", "user", "assistant")
_TOOL_FIELDS = ("tool_calls", "function_call")


class Message(TypedDict):
    role: str
    content: str


Row = list[Message] | str
"""A conversation, whose assistant turns are trained, or a text that is trained whole."""


@dataclass(frozen=True)
class Layout:
    fields: tuple[str, ...]
    read: Callable[..., Row]  # takes the record, then the names in `fields`


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row of a data file with its line number. The first bad one raises `DataError`."""
    layout = None
    for line, record in read_records(path):
        try:
            layout = _layout_of(record, previous=layout)
            yield line, layout.read(record, *layout.fields)
        except DataError as error:
            raise row_error(path, line, error) from None
    if layout is None:
        raise DataError(f"{path} is empty: it has no rows")


def check_rows(path: Path, options: DataOptions | None = None) -> None:
    """Refuse a broken file without a tokenizer. A pipe can be read only once, so it is left."""
    if options not in (None, DataOptions(), DataOptions().for_evaluation()):
        raise DataError("the data flags are not implemented in this version of lorapass")
    if not (path.is_fifo() or path.is_char_device()):
        for _ in read_rows(path):
            pass


def _layout_of(record: dict[str, Any], previous: Layout | None) -> Layout:
    filled = {name for name, value in record.items() if value is not None}
    # Half of the file's own layout is a broken row, even if it also has a `text` column.
    if previous and len(filled.intersection(previous.fields)) == len(previous.fields) - 1 > 0:
        return previous
    for layout in LAYOUTS:
        if filled.issuperset(layout.fields):
            return layout
    for layout in LAYOUTS:
        if not record.keys().isdisjoint(layout.fields):
            return layout
    known = [name for layout in LAYOUTS for name in layout.fields]
    hints = (did_you_mean(name[:40].lower(), known) for name in list(record)[:20])
    raise DataError(
        f"the fields {reprlib.repr(list(record))} fit no layout. A row needs one of: "
        f"{'; '.join(' and '.join(layout.fields) for layout in LAYOUTS)}."
        + next(filter(None, hints), "")
    )


def _string(record: dict[str, Any], name: str, *, may_be_empty: bool = False) -> str:
    if name not in record:
        raise DataError(f"{name!r} is missing; the fields are {reprlib.repr(list(record))}")
    value = record[name]
    if not isinstance(value, str):
        raise DataError(f"{name!r} must be a string, but it is {json_kind(value)}")
    if not (may_be_empty or value.strip()):
        raise DataError(f"{name!r} is empty")
    if half := LONE_SURROGATE.search(value):
        raise DataError(f"{name!r} holds {half.group()!a}, a lone half of a surrogate pair")
    return value


def _exchange(record: dict[str, Any], request: str, answer: str) -> Row:
    return [
        Message(role="user", content=_string(record, request)),
        Message(role="assistant", content=_string(record, answer)),
    ]


def _conversation(record: dict[str, Any], name: str) -> Row:
    entries = record[name]
    if not isinstance(entries, list):
        raise DataError(f"{name!r} must be a list, but it is {json_kind(entries)}")
    if len(entries) > MAX_MESSAGES:
        raise DataError(f"{len(entries):,} messages are more than the limit of {MAX_MESSAGES:,}")
    if record.get("tools") or record.get("functions"):
        raise DataError("tools are not implemented in this version of lorapass")
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            messages.append(_message(entry))
        except DataError as error:
            raise DataError(f"message {number}: {error}") from None
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(f"{name!r} has no assistant message, so there is nothing to train on")
    return messages


def _message(entry: Any) -> Message:
    if not isinstance(entry, dict):
        raise DataError(f"it must be an object with role and content, but is {json_kind(entry)}")
    role = _string(entry, "role")
    if role in ("tool", "function") or any(entry.get(name) for name in _TOOL_FIELDS):
        raise DataError("tool calls are not implemented in this version of lorapass")
    if entry.get("weight") not in (None, 1):
        raise DataError("a 'weight' other than 1 is not implemented in this version of lorapass")
    if role not in ROLES:
        raise DataError(
            f"the role {reprlib.repr(role)} is not one of {', '.join(ROLES)}."
            + did_you_mean(role[:40].lower(), ROLES)
        )
    return Message(role=role, content=_string(entry, "content", may_be_empty=role == "system"))


# A record that fits several layouts takes the first.
LAYOUTS = (
    Layout(("messages",), _conversation),
    Layout(("question", "answer"), _exchange),
    Layout(("prompt", "completion"), _exchange),
    Layout(("text",), _string),
)
