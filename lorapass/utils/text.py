"""Helpers for wording messages, and for showing text that came from a file or a library."""

import re

# Control characters but tab and newline, overrides of text direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def first_line(error: object) -> str:
    """The first line of an error's message, or the name of its class if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def one_line(error: object) -> str:
    """An error's whole message on one line, or the name of its class if it has none."""
    return " ".join(str(error).split()) or type(error).__name__


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey spelled out. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def printable_line(text: str) -> str:
    """`text` as one printable line, such as a module's name: tabs and newlines are spelled too."""
    return text if text.isprintable() else repr(text)[1:-1]


def count_of(number: int, noun: str) -> str:
    """`1 row`, or `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
