"""Keeps a turn marker that a message spells out from becoming that token.

The marker gets `LITERAL` after its first character. A template passes that on like any text. The
tokenizer then finds no marker, and removes `LITERAL` before it splits the text.
"""

import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from lorapass.errors import DataError

LITERAL = "\ufde7"  # Unicode reserves it for a program's internal use.

Span = tuple[int, int]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        tokens = any_of(marker for marker in markers if len(marker) > 1)
        self._marker = tokens
        self._first_character = re.compile(f"(?={tokens.pattern}).", re.S)

    def __call__(self, value: Any) -> Any:
        """`value` with each marker in its strings made literal."""
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, str) and self._marker.search(value):
            return self._first_character.sub(rf"\g<0>{LITERAL}", value)
        return value


def refuse_reserved(value: Any) -> None:
    if LITERAL in json.dumps(value, ensure_ascii=False, default=str):
        raise DataError(f"it holds {LITERAL!a}, which Unicode reserves and is no character")


class Encoder:
    """Tokenizes rendered text in which some markers are literal."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode_escaped(self, text: str) -> tuple[list[int], list[Span]]:
        encoding = self._for_escaped.encode(text, add_special_tokens=False)
        markers = self._tokenizer.added_tokens_decoder
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelled = text[start:end].strip()
            marker = markers[token].content if token in markers else None
            if LITERAL in spelled and spelled.replace(LITERAL, "") == marker:
                raise DataError(
                    f"it spells {marker!r}, which the tokenizer can only read as that token"
                )
        return encoding.ids, encoding.offsets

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
