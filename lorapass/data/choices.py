"""Writes the choices of a multiple-choice question as lines of its request."""

import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from lorapass.data.fields import json_text, parse_cell
from lorapass.errors import DataError

_LISTS = ("choices", "options", "answer_choices", "answer_options")
_COLUMN = re.compile(r"(?:option|opt|op|choice|answer|ans)_?([a-j1-9]|0)|([a-j])")


def choice_fields(record: Mapping[str, Any], free: Iterable[str]) -> tuple[str, ...]:
    """One field that lists the choices, or one for each: `a`, `b`, or `option_1`, `option_2`."""
    for name in (name for name in _LISTS if name in free):
        value = record[name]
        # An object of `options` with other keys holds settings, such as a temperature.
        if name != "options" or not isinstance(value, dict) or "text" in value or _is_keyed(value):
            return (name,)
    columns = sorted(filter(_COLUMN.fullmatch, free))
    return tuple(columns) if len(columns) > 1 else ()


def choices_text(record: Mapping[str, Any], names: tuple[str, ...], answer: str) -> str:
    if len(names) > 1:
        labels = (name[-1].upper() for name in names)
        return _lines(zip(labels, map(record.get, names), strict=True))
    value = record[names[0]]
    if isinstance(value, str):
        try:
            value = parse_cell(value, names[0]) if value.lstrip()[:1] in "[{" else value
        except DataError:
            return value
    if isinstance(value, list) and all(isinstance(e, dict) and "text" in e for e in value):
        labels_given = [each["label"] for each in value if "label" in each]
        value = {"label": labels_given, "text": [each["text"] for each in value]}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        if isinstance(value.get("label"), list) and len(value["label"]) == len(value["text"]):
            return _lines(zip(value["label"], value["text"], strict=True))
        value = value["text"]
    if isinstance(value, dict):
        return _lines(value.items())
    if not isinstance(value, list):
        return _text(value)
    has_labels = all(re.match(r"\(?\w[.):]\s?\D", _text(each)) for each in value)
    # Letters would mislead where the answer is a number, which may count from 0 or from 1.
    if has_labels or answer.strip().isdigit() or len(value) > len(string.ascii_uppercase):
        return "\n".join(map(_text, value))
    return _lines(zip(string.ascii_uppercase, value, strict=False))


def _is_keyed(value: dict[str, Any]) -> bool:
    return all(len(str(key)) == 1 for key in value)


def _lines(choices: Iterable[tuple[Any, Any]]) -> str:
    return "\n".join(f"{label}. {_text(choice)}" for label, choice in choices if choice != "")


def _text(choice: Any) -> str:
    return choice if isinstance(choice, str) else json_text(choice, "choices")
