"""Keeps a turn marker that a message spells out from becoming that token.

The marker gets `LITERAL` after its first character. A template passes that on like any text. The
tokenizer then finds no marker, and removes `LITERAL` before it splits the text.
"""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from lorapass.errors import DataError

LITERAL = "\ufde7"  # Unicode reserves it for a program's internal use.

Span = tuple[int, int]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `tokens`."""
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Escaper:
    """Makes the given markers literal wherever a value spells them."""

    def __init__(self, markers: Collection[str]) -> None:
        self._marker = any_of(marker for marker in markers if len(marker) > 1)
        self._first_character = re.compile(f"(?={self._marker.pattern}).", re.S)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, str) and self._marker.search(value):
            return self._first_character.sub(rf"\g<0>{LITERAL}", value)
        return value


def refuse_reserved(value: Any) -> None:
    """Refuse data that holds `LITERAL` itself."""
    if LITERAL in json.dumps(value, ensure_ascii=False, default=str):
        raise DataError(f"it holds {LITERAL!a}, which Unicode reserves and is no character")


class Encoder:
    """Tokenizes rendered text in which some markers are literal."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode_escaped(self, text: str) -> tuple[list[int], list[Span]]:
        """The token ids, and the span of each in the text without its `LITERAL`s."""
        encoding = self._for_escaped.encode(text, add_special_tokens=False)
        markers = self._tokenizer.added_tokens_decoder
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelled = text[start:end].strip()
            marker = markers[token].content if token in markers else None
            if LITERAL in spelled and spelled.replace(LITERAL, "") == marker:
                raise DataError(
                    f"it spells {marker!r}, which the tokenizer can only read as that token"
                )
        kept = [0, *itertools.accumulate(character != LITERAL for character in text)]
        return encoding.ids, [(kept[start], kept[end]) for start, end in encoding.offsets]

    @functools.cached_property
    def _for_escaped(self) -> Any:
        backend = self._tokenizer.backend_tokenizer
        state = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        removal = {"type": "Replace", "pattern": {"String": LITERAL}, "content": ""}
        steps = filter(None, [removal, state["normalizer"]])
        state["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
        for token in state["added_tokens"]:
            token["normalized"] = False  # or it would be looked for after the removal
        return type(backend).from_str(json.dumps(state))
