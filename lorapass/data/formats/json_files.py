"""Reads JSON Lines, an array of rows, such an array inside an object, or objects in a row."""

import contextlib
import io
import re
from collections.abc import Iterator, Set
from typing import Any

from lorapass.data.formats.json_scanner import JsonScanner
from lorapass.data.formats.streams import Text
from lorapass.data.json_values import parse_json
from lorapass.data.places import Place, within
from lorapass.errors import DataError
from lorapass.notices import notice

_WRAPPER_KEYS = ("data", "dataset", "rows", "records", "items", "examples", "samples", "train")
_FENCE = "```"
_PREAMBLE = re.compile(r"(?:[^\S\n]*+(?:(?://|#|```).*+)?\n)*+")

Values = Iterator[tuple[Place, Any]]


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
        return _lines(text, is_fenced)
    return _stream(text, wrapper, is_fenced)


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
        while isinstance(key := scanner.value(), str) and key.lower() not in fields:
            scanner.expect(":")
            if key.lower() in _WRAPPER_KEYS and scanner.take("["):
                row = scanner.value()
                return key if isinstance(row, dict) and not {"role", "from"} & set(row) else None
            scanner.value()
            scanner.expect(",")
    return None


def _lines(text: Text, is_fenced: bool) -> Values:
    for line in map(str.strip, text):
        if line and not (is_fenced and line == _FENCE):
            with within(text.place):
                value = parse_json(line)
            yield text.place, value


def _stream(text: Text, wrapper: str | None, is_fenced: bool) -> Values:
    scanner = JsonScanner(text.read, text.line + 1)
    values = _top_level(scanner, text.name, wrapper, is_fenced)
    row = 1
    try:
        for line, value in values:
            yield Place(text.name, row, line), value
            row += 1
    except DataError as error:
        raise Place(text.name, row, scanner.line).error(error) from None


def _top_level(
    scanner: JsonScanner, name: str, wrapper: str | None, is_fenced: bool
) -> Iterator[tuple[int, Any]]:
    while opening := scanner.peek():
        if is_fenced and opening == "`":
            scanner.expect("`")
        elif opening == "[":
            yield from _elements(scanner)
        elif wrapper is not None:
            yield from _wrapped(scanner, name, wrapper)
        else:
            yield scanner.line, scanner.value()


def _elements(scanner: JsonScanner) -> Iterator[tuple[int, Any]]:
    scanner.expect("[")
    while not scanner.take("]"):
        yield scanner.line, scanner.value()
        if scanner.peek() != "]":
            scanner.expect(",")


def _wrapped(scanner: JsonScanner, name: str, wrapper: str) -> Iterator[tuple[int, Any]]:
    scanner.expect("{")
    while not scanner.take("}"):
        key = scanner.value()
        scanner.expect(":")
        if key == wrapper:
            yield from _elements(scanner)
        elif isinstance(scanner.value(), list):
            notice(f"{name}: the rows are those of {wrapper!r}; {str(key)[:40]!r} is not read")
        if scanner.peek() != "}":
            scanner.expect(",")
