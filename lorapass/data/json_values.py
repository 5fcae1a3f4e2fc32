"""Parses one JSON value within the limits, and words what is wrong with it."""

import json
import re
from typing import Any

from lorapass.data.row_limits import MAX_NESTING, TOO_DEEP
from lorapass.errors import DataError

# Possessive, and content with an unclosed string, so that matching stays linear.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_WRONG_OPENINGS = {
    ("```",): "a Markdown fence",
    ("#", "//", "/*"): "a comment",
    ("{'",): "a Python dict, where JSON has double quotes",
}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise DataError(f"the field {key[:40]!r} appears twice, with different values")
    return record


def _integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise DataError("a number has too many digits") from None


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=_integer)


def parse_json(text: str) -> Any:
    check_nesting(text)
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{syntax_problem(error)} at column {error.colno}") from None


def syntax_problem(error: json.JSONDecodeError, start: int = 0) -> str:
    """What is wrong with the value that begins at `start`."""
    for opening, meaning in _WRONG_OPENINGS.items():
        if error.doc.startswith(opening, start):
            return f"not valid JSON: {meaning} begins"
    before, after = error.doc[: error.pos], error.doc[error.pos :]
    if after == "," or (before.rstrip().endswith(",") and after.startswith(("}", "]"))):
        return "not valid JSON: a trailing comma"
    return f"not valid JSON: {error.msg.removesuffix(' at')}"


def check_nesting(text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text):
        depth += _DEPTH_CHANGE.get(match.group(), 0)
        if depth > MAX_NESTING:
            raise DataError(TOO_DEEP)


def json_kind(value: Any) -> str:
    """What JSON calls the type of `value`, for messages."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    kinds: dict[type, str] = {
        str: "a string",
        list: "a list",
        dict: "an object",
        int: "a number",
        float: "a number",
    }
    return kinds.get(type(value), f"of type {type(value).__name__}")
