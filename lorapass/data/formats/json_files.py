"""Reads JSON Lines, an array of rows, such an array inside an object, or objects in a row."""

import contextlib
import io
import re
from collections.abc import Iterator, Set
from typing import Any

from lorapass.data.fields import plain_name
from lorapass.data.formats.json_scanner import JsonScanner
from lorapass.data.formats.json_tables import Values, unpacked
from lorapass.data.formats.streams import Text
from lorapass.data.json_values import parse_json
from lorapass.data.layouts import MESSAGES
from lorapass.data.messages import is_message
from lorapass.data.places import Place, within
from lorapass.errors import DataError
from lorapass.notices import notice

_WRAPPER_KEYS = ("data", "dataset", "rows", "records", "items", "examples", "samples", "train")
_HELD_OUT_KEYS = ("test", "validation", "valid", "val", "dev", "eval")
_FENCE = "```"
_PREAMBLE = re.compile(r"(?:[^\S\n]*+(?:(?://|#|```).*+)?\n)*+")


def opens_as_json(head: str) -> bool:
    """Whether a file of unknown format is JSON, and not prose that begins with a bracket."""
    return re.match(r'\s*(\[\s*)*\{\s*"', head[len(_preamble(head)) :]) is not None


def read_json(text: Text, fields: Set[str]) -> Values:
    """Each row's value. `fields` are the names that mark an object as a row, not a wrapper."""
    preamble = _preamble(text.head)
    body = text.head[len(preamble) :].lstrip()
    if preamble.strip():
        notice(f"{text.name}: passing over the comment or Markdown fence above the first row")
    for _ in range(preamble.count("\n")):
        text.readline()
    is_fenced = _FENCE in preamble
    has_lines = _has_row_per_line(body)
    has_several_rows = has_lines and body.partition("\n")[2].lstrip().startswith("{")
    wrapper = None if has_several_rows else _wrapper_key(body, fields)
    if has_lines and wrapper is None:
        return unpacked(_lines(text, is_fenced), fields)
    return unpacked(_stream(text, wrapper, is_fenced, fields), fields)


def _preamble(head: str) -> str:
    match = _PREAMBLE.match(head)
    return match.group() if match else ""


def _has_row_per_line(body: str) -> bool:
    """If so, a row that is cut short is reported on its own line, and not on the next."""
    first, _, rest = body.partition("\n")
    first, following = first.rstrip(), rest.lstrip()[:1]
    if body.startswith("["):
        return first.endswith("]") and following == "["
    goes_on = first.endswith(("{", "[", ":")) or (first.endswith(",") and following == '"')
    return not (body.startswith("{") and goes_on)


def _wrapper_key(body: str, fields: Set[str]) -> str | None:
    """The key of the rows in a file such as {"version": 2, "data": [{...}, ...]}."""
    scanner = JsonScanner(io.StringIO(body).read)
    # Whatever is wrong here is met again, and reported with its row, when the file is read.
    with contextlib.suppress(DataError):
        scanner.expect("{")
        while isinstance(key := scanner.value(), str):
            scanner.expect(":")
            if scanner.take("["):
                if scanner.peek() != "]" and _is_row(scanner.value(), plain_name(key), fields):
                    return key
                while scanner.take(","):
                    scanner.value()
                scanner.expect("]")
            else:
                scanner.value()
            if plain_name(key) in fields:
                break
            scanner.expect(",")
    return None


def _is_row(value: Any, key: str, fields: Set[str]) -> bool:
    """Whether the first value in the list under `key` is a row, and not a part of one."""
    if not isinstance(value, dict) or is_message(value) or key in _HELD_OUT_KEYS:
        return False
    names = set(map(plain_name, value))
    if key in (*MESSAGES, "history"):
        return not names.isdisjoint(MESSAGES)
    return key in _WRAPPER_KEYS or not names.isdisjoint(fields)


def _lines(text: Text, is_fenced: bool) -> Values:
    for line in map(str.strip, text):
        if line and not (is_fenced and line == _FENCE):
            with within(text.place):
                value = parse_json(line)
            yield text.place, value


def _stream(text: Text, wrapper: str | None, is_fenced: bool, fields: Set[str]) -> Values:
    scanner = JsonScanner(text.read, text.line + 1)
    values = _top_level(scanner, text.name, wrapper, is_fenced, fields)
    row = 1
    try:
        for line, value in values:
            yield Place(text.name, row, line), value
            row += 1
    except DataError as error:
        raise Place(text.name, row, scanner.line).error(error) from None


def _top_level(
    scanner: JsonScanner, name: str, wrapper: str | None, is_fenced: bool, fields: Set[str]
) -> Iterator[tuple[int, Any]]:
    while opening := scanner.peek():
        if is_fenced and opening == "`":
            scanner.expect("`")
        elif opening == "[":
            yield from _elements(scanner)
        elif wrapper is not None:
            yield from _wrapped(scanner, name, wrapper, fields)
        else:
            yield scanner.line, scanner.value()


def _elements(scanner: JsonScanner) -> Iterator[tuple[int, Any]]:
    scanner.expect("[")
    while not scanner.take("]"):
        yield scanner.line, scanner.value()
        if scanner.peek() != "]":
            scanner.expect(",")


def _wrapped(
    scanner: JsonScanner, name: str, wrapper: str, fields: Set[str]
) -> Iterator[tuple[int, Any]]:
    scanner.expect("{")
    while not scanner.take("}"):
        key = scanner.value()
        scanner.expect(":")
        if key == wrapper:
            yield from _elements(scanner)
        elif plain_name(str(key)) in fields:
            raise DataError(
                f"it is ambiguous whether the rows are in {wrapper[:40]!r} or beside it, with "
                f"{key!r}: save them as JSON Lines"
            )
        elif isinstance(scanner.value(), list):
            notice(f"{name}: the rows are those of {wrapper!r}; {str(key)[:40]!r} is not read")
        if scanner.peek() != "}":
            scanner.expect(",")
