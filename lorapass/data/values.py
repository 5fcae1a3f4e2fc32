"""The limits on a row, which are the same in every format, and the JSON decoder that keeps them."""

import json
import re
from typing import Any

from lorapass.errors import DataError

MAX_ROW_CHARACTERS = 2_000_000
MAX_NESTING = 32

TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
LONE_SURROGATE = re.compile("[\ud800-\udfff]")

_KINDS = {str: "a string", list: "a list", dict: "an object", int: "a number", float: "a number"}


def check_value(value: Any) -> None:
    """Hold a value to the limits. A number counts as a character."""
    level, characters = [value], 0
    for depth in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for each in level:
            if not isinstance(each, dict | list | tuple):
                characters += len(each) if isinstance(each, str | bytes) else 1
            elif depth == MAX_NESTING:
                raise DataError(TOO_DEEP)
            else:
                inner += each.values() if isinstance(each, dict) else each
        if characters > MAX_ROW_CHARACTERS:
            raise DataError(TOO_LONG)
        if not (level := inner):
            return


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise DataError(f"the field {key[:40]!r} appears twice, with different values")
    return record


DECODER = json.JSONDecoder(object_pairs_hook=object_of)


def json_kind(value: Any) -> str:
    """What JSON calls the type of `value`, for messages."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return _KINDS.get(type(value), f"of type {type(value).__name__}")
