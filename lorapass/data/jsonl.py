"""Reads JSON Lines within fixed limits on memory and depth."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapass.data.encoding import encoding_of
from lorapass.errors import DataError

MAX_ROW_CHARACTERS = 2_000_000
MAX_NESTING = 32

LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Possessive, and content with an unclosed string, so that matching stays linear.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_WRONG_OPENINGS = {
    ("[",): "a JSON array",
    ("```",): "a Markdown fence",
    ("#", "//", "/*"): "a comment",
    ("version https://git-lfs",): "a Git LFS pointer, whose file was not fetched",
}
_SHAPE = "A data file is JSON Lines: one whole JSON object on each line."


def row_error(path: Path, line: int, problem: object) -> DataError:
    """Rows are numbered as an editor numbers lines."""
    return DataError(f"{path}, row {line} (line {line}): {problem}")


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in the file with its line number. Blank lines are passed over."""
    for number, line in _read_lines(path):
        # Files joined with `cat` carry byte-order marks in the middle.
        line = line.lstrip("\ufeff").strip()
        if not line:
            continue
        try:
            yield number, _parse(line)
        except DataError as error:
            raise row_error(path, number, error) from None


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            encoding = encoding_of(file.peek(4))
            # Bad bytes become surrogates, to be reported on their own line and not a block early.
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            text = io.TextIOWrapper(file, encoding, errors)
            for number in itertools.count(1):
                line = text.readline(MAX_ROW_CHARACTERS + 1)
                if not line:
                    return
                if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                    limit = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
                    raise row_error(path, number, f"{limit} {_SHAPE}")
                yield number, line
    except UnicodeError:
        raise row_error(path, number, f"the file is cut short, or is not {encoding}") from None
    except OSError as error:
        raise DataError(f"cannot read the data file {path}: {error.strerror}") from None


def _parse(line: str) -> dict[str, Any]:
    if bad := LONE_SURROGATE.search(line):
        raise DataError(
            f"column {bad.start() + 1} is not valid UTF-8 or UTF-16. Save the file as UTF-8 text."
        )
    _check_nesting(line)
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise DataError(f"not valid JSON: {_syntax_problem(error)}. {_SHAPE}") from None
    except DataError:
        raise
    except ValueError:
        raise DataError("a number has too many digits") from None
    if not isinstance(record, dict):
        raise DataError(f"the row is {json_kind(record)}. {_SHAPE}")
    return record


def json_kind(value: Any) -> str:
    """What JSON calls the type of `value`, for messages."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    kinds: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    for opening, meaning in _WRONG_OPENINGS.items():
        if error.doc.startswith(opening):
            return f"the line begins {meaning}"
    before, after = error.doc[: error.pos], error.doc[error.pos :]
    if after == "," or (before.rstrip().endswith(",") and after.startswith(("}", "]"))):
        return f"a trailing comma near column {error.colno}"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _check_nesting(line: str) -> None:
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(line):
        depth += _DEPTH_CHANGE.get(match.group(), 0)
        if depth > MAX_NESTING:
            raise DataError(f"nested deeper than the limit of {MAX_NESTING} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise DataError(f"the field {key[:40]!r} appears twice, with different values")
    return record
