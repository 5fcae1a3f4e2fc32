"""Takes typed values out of a record, and words what is wrong with them."""

import ast
import functools
import json
import re
import reprlib
import unicodedata
from collections.abc import Collection
from typing import Any

from lorapass.data.values import DECODER, LONE_SURROGATE, TOO_DEEP, check_value, json_kind
from lorapass.errors import DataError

_OPENS_AS_LIST = re.compile(r"\s*\[\s*(\{\s*[\"']|\[\s*[\"']|\]\s*$)")
_NAMES = reprlib.Repr()
_NAMES.maxlist, _NAMES.maxstring = 12, 40


class FileError(DataError):
    """A fault of the whole file that shows in one row, which is therefore never skipped."""


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


@functools.lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """`system_prompt` for ` System Prompt `: case, width and punctuation do not count."""
    words = re.split(r"[\s_.:*\ufeff-]+", unicodedata.normalize("NFKC", name).lower())
    return "_".join(filter(None, words))


def listed(names: Collection[Any]) -> str:
    """Names from a file, short enough for a message."""
    return _NAMES.repr(list(names))


def string_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{name!r} must be a string, but it is {json_kind(value)}")
    if half := LONE_SURROGATE.search(value):
        raise DataError(f"{name!r} holds {half.group()!a}, a lone half of a surrogate pair")
    return value


def json_text(value: Any, name: str) -> str:
    try:
        return string_of(json.dumps(value, ensure_ascii=False), name)
    except TypeError:
        raise DataError(f"{name!r} holds a value that JSON does not have") from None


def holds_list(value: Any) -> bool:
    """Whether `value` is a list, or a cell that spells one out."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_OPENS_AS_LIST.match(value)))


def list_of(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_cell(value, name)
    if not isinstance(value, list):
        raise DataError(f"{name!r} must be a list, but it is {json_kind(value)}")
    return value


def parse_cell(text: str, name: str) -> Any:
    """A structure spelled out in a string: as JSON, or in Python's way, as pandas saves it."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise DataError(f"{name!r}: {TOO_DEEP}") from None
    except ValueError as error:
        try:
            value = ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise DataError(f"{name!r}: not valid JSON: {error}") from None
    check_value(value)
    return value
