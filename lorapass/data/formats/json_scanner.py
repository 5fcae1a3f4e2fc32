"""Takes JSON values off a stream one at a time, holding little more than one of them."""

import json
import re
from collections.abc import Callable
from typing import Any

from lorapass.data.formats.streams import undecoded
from lorapass.data.json_values import DECODER, check_nesting, syntax_problem
from lorapass.data.row_limits import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG
from lorapass.errors import DataError

_BLOCK = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# An error this near the end of what was read may only be a literal or an escape cut in two.
_LONGEST_LITERAL = 16


class JsonScanner:
    def __init__(self, read: Callable[[int], str], line: int = 1) -> None:
        self.line = line
        self._read = read
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character but white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        """Pass over `character` if it comes next."""
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def expect(self, character: str) -> None:
        if not self.take(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise DataError(f"not valid JSON: expected {character!r}, but found {found}")

    def value(self) -> Any:
        self.peek()
        value, end = self._decode()
        source = self._buffer[self._at : end]
        if len(source) > MAX_ROW_CHARACTERS:
            raise DataError(TOO_LONG)
        if problem := undecoded(source):
            raise DataError(problem)
        check_nesting(source)
        self._advance(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            held = len(self._buffer) - self._at
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise DataError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
                may_go_on = near_end or error.msg.startswith("Unterminated")
                if may_go_on and held > MAX_ROW_CHARACTERS:
                    raise DataError(TOO_LONG) from None
                if not (may_go_on and self._extend()):
                    line = self.line + self._buffer.count("\n", self._at, error.pos)
                    raise DataError(f"{syntax_problem(error, self._at)} at line {line}") from None
            else:
                # Only a number can seem whole when it is not.
                near_end = end >= len(self._buffer) - _LONGEST_LITERAL
                if not (near_end and isinstance(value, int | float) and self._extend()):
                    return value, end

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        # Doubling keeps the repeated parsing of one long value linear.
        more = self._read(max(_BLOCK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
