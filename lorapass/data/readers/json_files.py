"""Reads JSON a row at a time: JSON Lines with `json`, and any other document with ijson."""

import contextlib
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator, Set
from typing import Any

from lorapass.data.layouts.detect import MESSAGES
from lorapass.data.layouts.messages import is_message
from lorapass.data.readers.text_file import TextFile
from lorapass.data.values import (
    MAX_IMAGE_BYTES,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    decode_json,
    embedded_length,
    object_of,
    plain_name,
)
from lorapass.errors import DataError
from lorapass.notices import notice

_WRAPPER_KEYS = ("data", "dataset", "rows", "records", "items", "examples", "samples", "train")
_HELD_OUT_KEYS = ("test", "validation", "valid", "val", "dev", "eval")
_PREAMBLE = re.compile(r"(?:[^\S\n]*+(?:(?://|#|```).*+)?\n)*+")
OPENS_AS_JSON = re.compile(_PREAMBLE.pattern + r'\s*(\[\s*)*\{\s*"')
_ROW_PER_LINE = re.compile(r"\s*(\{[^\r\n]*\}|\[[^\r\n]*\])[ \t]*[\r\n][\s\ufeff]*+[^,}\]]")
_UP_TO_AN_OBJECT = re.compile(r'.[^{]*+(?:\{(?!\s*")[^{]*+)*+', re.S)
# Python writes NaN for an empty cell. A quote after a letter closes a string, so this is in none.
_NAN = re.compile(r'NaN(?:(?<=\w":NaN)|(?<=\w": NaN))')


def read_json(text: TextFile, fields: Set[str], held_out: bool) -> Iterator[Any]:
    """Each row's value. `fields` are the names that mark an object as a row, not as a wrapper.

    Of a wrapper with several splits, `held_out` chooses the one to evaluate on.
    """
    preamble = _PREAMBLE.findall(text.head[: 1 << 16])[0]
    if text.skip(preamble.count("\n")).strip():
        notice(f"{text.name}: passing over the comment or Markdown fence on top")
    body = text.head[len(preamble) :]
    if "```" in preamble:
        text.chunks = (chunk for chunk in text.chunks if chunk.strip() != "```")
        body = body.rstrip().removesuffix("```")
    has_lines = _ROW_PER_LINE.match(body)
    return _line_rows(text) if has_lines else iter(_Document(text, fields, held_out))


def _line_rows(text: TextFile) -> Iterator[Any]:
    text.begin_row(text.line + 1)
    for line in text.lines():
        if line.strip():
            value = decode_json(line)
            # A list of messages is one row. One of other objects is a file that was joined on.
            first = value[0] if isinstance(value, list) and value else None
            yield from value if isinstance(first, dict) and not is_message(first) else [value]
        text.begin_row(text.line + 1)


class _Document:
    """The rows of an array, of arrays inside an object, or of objects one after another."""

    def __init__(self, text: TextFile, fields: Set[str], held_out: bool) -> None:
        self._text, self._fields, self._held_out = text, fields, held_out

    def __iter__(self) -> Iterator[Any]:
        import ijson

        pieces = (_NAN.sub("null", self._text.take(each)).encode() for each in self._pieces())
        self._events = _events_of(pieces)
        try:
            for event, value in self._events:
                rows = self._object_rows() if event == "start_map" else self._elements()
                for row in rows if event in ("start_map", "start_array") else [value]:
                    yield row
                    self._text.begin_row(self._text.location.row + 1)
        except RecursionError:
            raise DataError(TOO_DEEP) from None
        except (ijson.JSONError, json.JSONDecodeError) as error:
            cause = str(error).partition(" at")[0][:80]  # without its offset in the whole file
            hint = ". Is there a comma before it?" * cause.endswith(("']'", "'}'"))
            raise DataError(f"not valid JSON in line {self._text.line}: {cause}{hint}") from None
        finally:
            self._events.close()

    def _pieces(self) -> Iterator[str]:
        """The text, cut so that the parser never reads far beyond the current row."""
        rest = ""
        for chunk in self._text.chunks:
            *pieces, rest = _UP_TO_AN_OBJECT.findall(rest + chunk)
            yield from pieces
            if rest.endswith(("\r", "\n")) or _is_too_long(rest):
                yield rest
                rest = ""
        yield rest

    def _object_rows(self) -> Iterator[Any]:
        """One row, the rows that the object wraps, or those of the table that it is."""
        pairs: list[tuple[str, Any]] = []
        wrapper, other_split, own_field, name = None, None, None, self._text.name
        is_whole = True
        for _, key in self._until("end_map"):
            event, value = next(self._events)
            if event == "start_array":
                location, elements = self._text.location, self._elements()
                first = list(itertools.islice(elements, 1))
                if first and not own_field and self._holds_rows(key, first[0], wrapper):
                    wrapper = key
                    yield from itertools.chain(first, elements)
                    continue
                if wrapper or (first and not own_field and _is_split(key, first[0])):
                    value, has_all = self._passed_over(itertools.chain(first, elements))
                    other_split, is_whole = key, is_whole and has_all
                else:
                    value = [*first, *elements]
                self._text.location = location
            pairs.append((key, value if event == "start_array" else self._value(event, value)))
            own_field = key if plain_name(key) in self._fields else own_field
        record = object_of(pairs)
        if wrapper and own_field:
            raise DataError(
                f"it is ambiguous whether the rows are in {wrapper!r} or beside it, with "
                f"{own_field!r}: save them as JSON Lines"
            )
        if wrapper:
            for key in (key for key, value in pairs if isinstance(value, list)):
                notice(f"{name}: the rows are those of {wrapper!r}; {key[:40]!r} is not read")
        elif other_split and not own_field:
            flag = "--eval-split train" if self._held_out else "it as --eval-data or --eval-split"
            raise DataError(
                f"the file's only rows are those of the split {other_split!r}: give {flag}, or "
                "name the list 'data'"
            )
        elif not is_whole:
            raise DataError(TOO_LONG)
        elif rows := _table_rows(record, self._fields):
            notice(f"{name}: its object is read as a table of {len(rows):,} rows")
            yield from rows
        else:
            yield record

    def _holds_rows(self, key: str, first: Any, earlier_wrapper: str | None) -> bool:
        """Whether the list that opens with `first` has rows to read, and not parts of one row."""
        key = plain_name(key)
        if not isinstance(first, dict) or is_message(first) or (self._held_out and key == "train"):
            return False
        fields = set(MESSAGES) if key in (*MESSAGES, "history") else self._fields
        if not earlier_wrapper:
            if key in _HELD_OUT_KEYS:
                return self._held_out
            return key in _WRAPPER_KEYS or _has_any(first, fields)
        # Further lists are read too, but held-out rows never join others.
        if _sounds_held_out(key) or not _has_any(first, fields):
            return False
        if _sounds_held_out(earlier_wrapper) and not self._held_out:
            raise DataError(
                f"it is ambiguous whether {earlier_wrapper[:40]!r} is held out. If so, name that "
                "list 'test'; if not, 'data'"
            )
        return not _sounds_held_out(earlier_wrapper)

    def _passed_over(self, elements: Iterable[Any]) -> tuple[list[Any], bool]:
        """As much of a list as a row may hold, and whether that is all. A split may be any size."""
        kept, characters = [], 0
        for element in elements:
            characters += self._text.row_text.tell()
            self._text.begin_row(self._text.location.row)
            if characters <= MAX_ROW_CHARACTERS:
                kept.append(element)
        return kept, characters <= MAX_ROW_CHARACTERS

    def _elements(self) -> Iterator[Any]:
        for event, value in self._until("end_array"):
            self._text.location = self._text.location._replace(line=self._text.line)
            yield self._value(event, value)

    def _value(self, event: str, value: Any) -> Any:
        """What begins with this event. ijson's own builder would drop a repeated key."""
        if event == "start_array":
            return [self._value(*each) for each in self._until("end_array")]
        if event == "start_map":
            keys = self._until("end_map")
            return object_of([(key, self._value(*next(self._events))) for _, key in keys])
        return value

    def _until(self, closing: str) -> Iterator[tuple[str, Any]]:
        return itertools.takewhile(lambda event: event[0] != closing, self._events)


def _events_of(pieces: Iterable[bytes]) -> Generator[tuple[str, Any], None, None]:
    """ijson's events. Its own loop leaves the parser open if a piece cannot be read."""
    import ijson

    events = ijson.sendable_list()
    # The C backends turn half a surrogate pair into "?", or into another character.
    backend = ijson.get_backend("python")
    parser = backend.basic_parse_coro(events, multiple_values=True, use_float=True)
    try:
        for piece in itertools.chain(filter(None, pieces), [b""]):
            try:
                with contextlib.suppress(StopIteration):
                    parser.send(piece)
            except Exception:
                yield from events  # They lead up to the row that is broken.
                raise
            yield from events
            events.clear()
    finally:
        # Left to the collector, a parser in mid-file would print a traceback.
        with contextlib.suppress(ijson.JSONError, ValueError):
            parser.close()


def _is_split(key: str, first: Any) -> bool:
    """Whether the list that opens with `first` is named as a split, and has objects."""
    return plain_name(key) in ("train", *_HELD_OUT_KEYS) and isinstance(first, dict)


def _sounds_held_out(key: str) -> bool:
    """Whether a word of the key names a held-out split, as in `test_data`."""
    return not set(_HELD_OUT_KEYS).isdisjoint(plain_name(key).split("_"))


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


def _is_too_long(text: str) -> bool:
    return len(text) - min(embedded_length(text), MAX_IMAGE_BYTES) > MAX_ROW_CHARACTERS
