"""Writes the choices of a multiple-choice question as lines of its request."""

import contextlib
import re
import string
from collections.abc import Mapping, Set
from typing import Any

from lorapass.data.values import as_text, first_of, parsed
from lorapass.errors import DataError

_COLUMN = re.compile(r"(option|opt|op|choice)_?[a-j\d]|((answer|ans)_?)?[a-j]")


def choice_fields(record: Mapping[str, Any], free: Set[str], answer: Any) -> tuple[str, ...]:
    """One field that lists the choices, or one for each: `a`, `b`, or `option_1`, `option_2`."""
    if name := first_of(("choices", "options", "answer_choices", "answer_options"), free):
        # An object of `options` with other keys holds settings, such as a temperature.
        keys = record[name] if name == "options" and isinstance(record[name], dict) else ()
        if "text" in keys or all(len(str(key)) == 1 for key in keys):
            return (name,)
    columns = tuple(sorted(filter(_COLUMN.fullmatch, free)))
    # Letters alone may be a sum's terms or a cell's indices.
    are_choices = columns[:3] == ("a", "b", "c") or str(answer).strip().lower() in columns
    return columns if len(columns) > 1 and (are_choices or max(map(len, columns)) > 1) else ()


def choices_text(record: Mapping[str, Any], names: tuple[str, ...], answer: str) -> str:
    """The choices in the fields `names`, one on each line."""
    value = record[names[0]] if len(names) == 1 else {n[-1].upper(): record[n] for n in names}
    with contextlib.suppress(DataError):  # Text may begin like a list.
        value = parsed(value, names[0])
    if isinstance(value, list) and all(isinstance(e, dict) and "text" in e for e in value):
        value = {key: [each[key] for each in value if key in each] for key in ("label", "text")}
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        labels = value.get("label", [])
        has_labels = isinstance(labels, list) and len(labels) == len(texts)
        value = dict(zip(map(str, labels), texts, strict=True)) if has_labels else texts
    if isinstance(value, list):
        lines = [as_text(each, names[0]) for each in value]
        has_labels = all(re.match(r"\(?\w[.):]\s?\D", line) for line in lines)
        # Letters would mislead where the answer is a number, which may count from 0 or from 1.
        if has_labels or answer.strip().isdigit() or len(lines) > len(string.ascii_uppercase):
            return "\n".join(lines)
        value = dict(zip(string.ascii_uppercase, lines, strict=False))
    if isinstance(value, dict):
        value = "\n".join(f"{k}. {as_text(v, names[0])}" for k, v in value.items() if v != "")
    return as_text(value, names[0])
