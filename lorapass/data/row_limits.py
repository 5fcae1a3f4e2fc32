"""The limits on one row, the same in every format."""

from typing import Any

from lorapass.errors import DataError

MAX_ROW_CHARACTERS = 2_000_000
MAX_NESTING = 32

TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def check_value(value: Any) -> None:
    """Hold a value that was not parsed from JSON to the limits. A number counts as a character."""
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
        if not inner:
            return
        level = inner
