"""Reads JSON a row at a time: lines, an array, an array inside an object, or objects in a row.

`json` decodes each row. Streaming parsers refuse the NaN that Python writes for an empty cell.
"""

import json
import re
from collections.abc import Iterator, Set
from typing import Any

from lorapass.data.fields import plain_name
from lorapass.data.formats.streams import Text
from lorapass.data.layouts import MESSAGES
from lorapass.data.messages import is_message
from lorapass.data.places import Place
from lorapass.data.values import (
    DECODER,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    check_value,
    object_of,
)
from lorapass.errors import DataError
from lorapass.notices import notice

_WRAPPER_KEYS = ("data", "dataset", "rows", "records", "items", "examples", "samples", "train")
_HELD_OUT_KEYS = ("test", "validation", "valid", "val", "dev", "eval")
_PREAMBLE = re.compile(r"(?:[^\S\n]*+(?:(?://|#|```).*+)?\n)*+")
OPENS_AS_JSON = re.compile(_PREAMBLE.pattern + r'\s*(\[\s*)*\{\s*"')
_ROW_PER_LINE = re.compile(r"\s*[{\[][^\r\n]*[}\]][ \t]*[\r\n][\s\ufeff]*+[^,}\]]")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` have byte-order marks in the middle.
_OPENS_WITH_OBJECT = re.compile(r"\[\s*(?=\{)")
_LONGEST_LITERAL = 16

Values = Iterator[tuple[Place, Any]]


class JsonFile:
    """`fields` are the names that mark an object as a row, and not as a wrapper of rows."""

    def __init__(self, text: Text, fields: Set[str], held_out: bool) -> None:
        self._text, self._fields, self._held_out = text, fields, held_out
        self._place = Place(text.name, 1, 1)  # of the row that is being read
        self._rows = 0

    def __iter__(self) -> Values:
        preamble = self._skip(_PREAMBLE)
        if preamble.strip():
            notice(f"{self._text.name}: passing over the comment or Markdown fence on top")
        self._has_lines = bool(_ROW_PER_LINE.match(self._text.ahead(MAX_ROW_CHARACTERS + 99)))
        try:
            while opening := self._begin_row():
                if opening == "`" and "```" in preamble:
                    self._text.take(1)
                elif opening == "{" and not self._has_lines:
                    yield from self._object()
                elif opening == "[" and (not self._has_lines or self._line_holds_rows()):
                    yield from self._array()
                else:
                    yield self._row(self._value())
        except DataError as error:
            raise self._place.error(error) from None

    def _line_holds_rows(self) -> bool:
        """As where files of one array each were joined. A list of messages is one row."""
        return self._text.ahead(2) == "[{" and not is_message(self._first_object())

    def _array(self) -> Values:
        for _ in self._members("]"):
            self._begin_row()
            yield self._row(self._value())
            self._begin_row()

    def _object(self) -> Values:
        """One row, a wrapper of rows, or a whole table."""
        pairs: list[tuple[str, Any]] = []
        wrapper, is_row, name, begin = None, False, self._text.name, self._text.taken
        for _ in self._members("}"):
            key = str(self._value())
            self._expect(":")
            if not is_row and self._holds_rows(plain_name(key), wrapper):
                wrapper = key
                yield from self._array()
            else:
                pairs.append((key, self._value()))
                is_row = is_row or plain_name(key) in self._fields
                if not wrapper and self._text.taken - begin >= MAX_ROW_CHARACTERS:
                    raise DataError(TOO_LONG)
        record = object_of(pairs)
        for key, value in pairs if wrapper else ():
            if plain_name(key) in self._fields:
                raise DataError(
                    f"it is ambiguous whether the rows are in {wrapper!r} or beside it, with "
                    f"{key!r}: save them as JSON Lines"
                )
            if isinstance(value, list):
                notice(f"{name}: the rows are those of {wrapper!r}; {key[:40]!r} is not read")
        if wrapper:
            return
        if not (self._rows or self._next()) and (rows := _table_rows(record, self._fields)):
            notice(f"{name}: its one object is read as a table of {len(rows):,} rows")
            check_value(record)
            yield from ((Place(name, number), row) for number, row in enumerate(rows, 1))
        else:
            yield self._row(record)

    def _holds_rows(self, key: str, earlier_wrapper: str | None) -> bool:
        """Whether a list follows whose objects are rows to read, and not parts of one row."""
        first = self._first_object()
        if first is None or is_message(first) or (self._held_out and key == "train"):
            return False
        if key in _HELD_OUT_KEYS:
            return self._held_out and not earlier_wrapper
        names = set(map(plain_name, first))
        if key in (*MESSAGES, "history"):
            return not names.isdisjoint(MESSAGES)
        is_named = key in _WRAPPER_KEYS and not earlier_wrapper
        return is_named or not names.isdisjoint(self._fields)

    def _members(self, closing: str) -> Iterator[None]:
        self._text.take(1)
        while self._next() != closing:
            yield
            if self._next() != closing:
                self._expect(",")
        self._text.take(1)

    def _begin_row(self) -> str:
        opening, line = self._next(), self._text.line
        self._place = Place(self._text.name, line if self._has_lines else self._rows + 1, line)
        return opening

    def _row(self, value: Any) -> tuple[Place, Any]:
        check_value(value)
        self._rows += 1
        return self._place, value

    def _skip(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text.buffer, self._text.at)
        return self._text.take(len(match.group()) if match else 0)

    def _next(self) -> str:
        """The next character but white space, or nothing at the end."""
        while self._text.ahead(1) and self._skip(_SPACE):
            pass
        return self._text.ahead(1)

    def _expect(self, character: str) -> None:
        if (found := self._next()) != character:
            found = repr(found) if found else "the end of the file"
            raise DataError(f"not valid JSON: expected {character!r}, but found {found}")
        self._text.take(1)

    def _first_object(self) -> Any:
        """That of the list which follows, without taking it; or None."""
        opening = self._next() == "[" and _OPENS_WITH_OBJECT.match(self._text.ahead(200))
        return self._decode(opening.end())[0] if opening else None

    def _value(self) -> Any:
        self._next()
        value, length = self._decode(0)
        self._text.take(length)
        return value

    def _decode(self, offset: int) -> tuple[Any, int]:
        text = self._text
        text.ahead(2 * _LONGEST_LITERAL)
        while True:
            try:
                value, end = DECODER.raw_decode(text.buffer, text.at + offset)
                return value, end - text.at
            except RecursionError:
                raise DataError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(text.buffer) - _LONGEST_LITERAL
                may_go_on = is_near_end or error.msg.startswith("Unterminated")
                if may_go_on and len(text.buffer) - text.at > MAX_ROW_CHARACTERS:
                    raise DataError(TOO_LONG) from None
                if not (may_go_on and text.extend()):
                    found = text.buffer[error.pos : error.pos + 20]
                    where = repr(found) if found else "the end of the file"
                    cause = error.msg.removesuffix(" at")
                    raise DataError(f"not valid JSON: {cause} at {where}") from None
            except ValueError as error:  # also a number with too many digits
                raise DataError(str(error).partition(";")[0]) from None


def _table_rows(table: dict[str, Any], fields: Set[str]) -> list[Any] | None:
    """The rows of an object that is a whole table, as pandas writes it."""
    parts = list(table.values())
    known = [part for name, part in table.items() if plain_name(name) in fields]
    if not known:  # {"id 1": {"question": ...}, ...}
        are_rows = all(isinstance(p, dict) and fields & set(map(plain_name, p)) for p in parts)
        return parts if are_rows else None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        keys = list(parts[0])  # {"question": {"0": ..., "1": ...}, ...}
        is_indexed = all(map(str.isdigit, keys))
        return [{name: table[name][key] for name in table} for key in keys] if is_indexed else None
    is_chat = not set(MESSAGES).isdisjoint(map(plain_name, table))
    if is_chat or not all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return None
    if any(isinstance(cell, dict | list) for part in known for cell in part):
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
