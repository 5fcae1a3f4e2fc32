"""Reads JSON a row at a time: lines, an array, an array inside an object, or objects in a row.

`json` decodes each row. ijson would refuse the NaN that Python writes for an empty cell, and would
turn half a surrogate pair into "?" and drop a repeated key without a word.
"""

import re
from collections.abc import Iterator, Set
from typing import Any

from lorapass.data.layouts.detect import MESSAGES
from lorapass.data.layouts.messages import is_message
from lorapass.data.readers.text_file import Text
from lorapass.data.values import MAX_ROW_CHARACTERS, TOO_LONG, decode_json, object_of, plain_name
from lorapass.errors import DataError
from lorapass.notices import notice

_WRAPPER_KEYS = ("data", "dataset", "rows", "records", "items", "examples", "samples", "train")
_HELD_OUT_KEYS = ("test", "validation", "valid", "val", "dev", "eval")
_PREAMBLE = re.compile(r"(?:[^\S\n]*+(?:(?://|#|```).*+)?\n)*+")
OPENS_AS_JSON = re.compile(_PREAMBLE.pattern + r'\s*(\[\s*)*\{\s*"')
_ROW_PER_LINE = re.compile(r"\s*[{\[][^\r\n]*[}\]][ \t]*[\r\n][\s\ufeff]*+[^,}\]]")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` have byte-order marks in the middle.
_OPENS_WITH_OBJECT = re.compile(r"\[\s*(?=\{)")


class JsonFile:
    """`fields` are the names that mark an object as a row, and not as a wrapper of rows."""

    def __init__(self, text: Text, fields: Set[str], held_out: bool) -> None:
        self._text, self._fields, self._held_out = text, fields, held_out
        self._preamble = text.take(len(text.match(_PREAMBLE)))
        self._has_lines = bool(text.match(_ROW_PER_LINE))
        self._rows = 0

    def __iter__(self) -> Iterator[Any]:
        if self._preamble.strip():
            notice(f"{self._text.name}: passing over the comment or Markdown fence on top")
        for row in self._values():
            self._rows += 1
            yield row

    def _values(self) -> Iterator[Any]:
        while opening := self._begin_row():
            if opening == "`" and "```" in self._preamble:
                self._text.take(1)
            elif opening == "{" and not self._has_lines:
                yield from self._object()
            elif opening == "[" and (not self._has_lines or self._line_holds_rows()):
                yield from self._array()
            else:
                yield self._value()

    def _line_holds_rows(self) -> bool:
        """As where files of one array each were joined. A list of messages is one row."""
        return self._text.ahead(2) == "[{" and not is_message(self._first_object())

    def _array(self) -> Iterator[Any]:
        for _ in self._members("]"):
            self._begin_row()
            yield self._value()
            self._begin_row()

    def _object(self) -> Iterator[Any]:
        """One row, a wrapper of rows, or a whole table."""
        pairs: list[tuple[str, Any]] = []
        wrapper, own_field, name, begin = None, None, self._text.name, self._text.taken
        for _ in self._members("}"):
            key = str(self._value())
            self._expect(":")
            if not own_field and self._holds_rows(plain_name(key), wrapper):
                wrapper = key
                yield from self._array()
                continue
            pairs.append((key, self._value()))
            own_field = key if plain_name(key) in self._fields else own_field
            if not wrapper and self._text.taken - begin >= MAX_ROW_CHARACTERS:
                raise DataError(TOO_LONG)
        if wrapper and own_field:
            raise DataError(
                f"it is ambiguous whether the rows are in {wrapper!r} or beside it, with "
                f"{own_field!r}: save them as JSON Lines"
            )
        record = object_of(pairs)
        if wrapper:
            for key in (key for key, value in pairs if isinstance(value, list)):
                notice(f"{name}: the rows are those of {wrapper!r}; {key[:40]!r} is not read")
        elif not (self._rows or self._next()) and (rows := _table_rows(record, self._fields)):
            notice(f"{name}: its one object is read as a table of {len(rows):,} rows")
            for row in rows:
                self._text.location = self._text.location._replace(row=self._rows + 1, line=None)
                yield row
        else:
            yield record

    def _holds_rows(self, key: str, earlier_wrapper: str | None) -> bool:
        """Whether a list follows whose objects are rows to read, and not parts of one row."""
        first = self._first_object()
        if first is None or is_message(first) or (self._held_out and key == "train"):
            return False
        if key in _HELD_OUT_KEYS:
            return self._held_out and not earlier_wrapper
        if key in (*MESSAGES, "history"):
            return _has_any(first, set(MESSAGES))
        return (key in _WRAPPER_KEYS and not earlier_wrapper) or _has_any(first, self._fields)

    def _members(self, closing: str) -> Iterator[None]:
        self._text.take(1)
        while self._next() != closing:
            yield
            if self._next() != closing:
                self._expect(",")
        self._text.take(1)

    def _begin_row(self) -> str:
        opening = self._next()
        self._text.begin_row(self._text.line if self._has_lines else self._rows + 1)
        return opening

    def _next(self) -> str:
        """The next character but white space, or nothing at the end."""
        while space := self._text.match(_SPACE):
            self._text.take(len(space))
        return self._text.ahead(1)

    def _expect(self, character: str) -> None:
        if (found := self._next()) != character:
            found = repr(found) if found else "the end of the file"
            raise DataError(f"not valid JSON: expected {character!r}, but found {found}")
        self._text.take(1)

    def _first_object(self) -> Any:
        """That of the list which follows, without taking it; or None."""
        opening = self._next() and self._text.match(_OPENS_WITH_OBJECT)
        return decode_json(self._text.buffer, self._text.at + len(opening))[0] if opening else None

    def _value(self) -> Any:
        self._next()
        value, end = decode_json(self._text.buffer, self._text.at)
        self._text.take(end - self._text.at)
        return value


def _has_any(value: Any, names: Set[str]) -> bool:
    return isinstance(value, dict) and not names.isdisjoint(map(plain_name, value))


def _table_rows(table: dict[str, Any], fields: Set[str]) -> list[Any] | None:
    """The rows of an object that is a whole table, as pandas writes it."""
    parts = list(table.values())
    known = [part for name, part in table.items() if plain_name(name) in fields]
    if not known:  # {"id 1": {"question": ...}, ...}
        return parts if all(_has_any(part, fields) for part in parts) else None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        keys = list(parts[0])  # {"question": {"0": ..., "1": ...}, ...}
        is_indexed = all(map(str.isdigit, keys))
        return [{name: table[name][key] for name in table} for key in keys] if is_indexed else None
    if not all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return None
    is_nested = any(isinstance(cell, dict | list) for part in known for cell in part)
    rows = [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None if is_nested or _has_any(table, set(MESSAGES)) else rows
