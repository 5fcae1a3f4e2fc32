"""Takes typed values out of a record, and words what is wrong with them."""

import ast
import functools
import json
import re
import reprlib
import unicodedata
from collections.abc import Collection
from typing import Any

from lorapass.data.encoding import LONE_SURROGATE
from lorapass.data.json_values import json_kind, parse_json
from lorapass.data.row_limits import TOO_DEEP, check_value
from lorapass.errors import DataError

_OPENS_AS_LIST = re.compile(r"\s*\[\s*(\{\s*[\"']|\[\s*[\"']|\]\s*$)")
_NAMES = reprlib.Repr()
_NAMES.maxlist, _NAMES.maxstring = 12, 40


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
        return parse_json(text)
    except DataError as error:
        problem = DataError(f"{name!r}: {error}")
    if TOO_DEEP in str(problem):
        raise problem
    try:
        value = ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise problem from None
    check_value(value)
    return value
