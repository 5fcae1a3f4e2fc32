"""Renders rows as the model's text, and finds the characters to train on."""

import re
from dataclasses import dataclass
from typing import Any

from lorapass.data.rows import Message, Row
from lorapass.errors import DataError, ModelError
from lorapass.notices import notice

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Stands in for an answer, to learn where the template puts it.
_PLACEHOLDER = "LORAPASS0ANSWER0PLACEHOLDER"

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    """A row as the model sees it, special tokens included, and the spans of it that are trained."""

    text: str
    spans: tuple[Span, ...]

    @property
    def trained(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


class ChatFormat:
    """A tokenizer's way of writing conversations. Training and generation share it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special}
        specials.update(tokenizer.all_special_tokens)
        longest_first = sorted(filter(str.strip, specials), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.special_ids = [tokenizer.convert_tokens_to_ids(token) for token in longest_first]
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos: str = tokenizer.bos_token if adds_bos else ""
        self._known_closing: str | None = None

    def render(self, row: Row) -> Rendered:
        return self._render_text(row) if isinstance(row, str) else self._render_conversation(row)

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the model writes the next answer."""
        return self._apply_template(messages, add_generation_prompt=True)

    def end_token_ids(self) -> list[int]:
        """The tokens at which an answer stops."""
        tokens = {*self._special.findall(self._closing()), self.tokenizer.eos_token} - {None}
        return sorted(self.tokenizer.convert_tokens_to_ids(token) for token in tokens)

    def _render_text(self, text: str) -> Rendered:
        eos = self._eos()
        text = self._bos + text.removeprefix(self._bos).removesuffix(eos) + eos
        return Rendered(text, ((len(self._bos), len(text)),))

    def _render_conversation(self, messages: list[Message]) -> Rendered:
        original = self._apply_template(messages)
        text, copied, spans = "", 0, []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start, end = self._locate_answer(messages, turn, original)
            if start < copied:
                raise DataError(f"the chat template puts message {turn + 1} out of order")
            closed = self._end_of_closing(original, end)
            text += original[copied:start]
            answer = original[start:closed] if closed else original[start:end] + self._added_eos()
            spans.append((len(text), len(text) + len(answer)))
            text += answer
            copied = closed or end
        return Rendered(text + original[copied:], tuple(spans))

    def _locate_answer(self, messages: list[Message], turn: int, text: str) -> Span:
        """An answer is what changes when it is swapped for a placeholder.

        Searching for its content would fail where the template trims or rewrites it, and
        rendering ever longer prefixes would fail where the template rewrites earlier turns.
        """
        placeholder = _PLACEHOLDER
        while placeholder in text:
            placeholder += placeholder
        swapped = messages.copy()
        swapped[turn] = Message(role="assistant", content=placeholder)
        before, found, after = self._apply_template(swapped).partition(placeholder)
        if not found:
            raise DataError(f"the chat template leaves out message {turn + 1}, an answer")
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if turn > 0:
            # The model must also write what the template puts between its prompt and the answer,
            # such as an empty reasoning block.
            prompt = self.prompt(messages[:turn])
            scaffold = text[len(prompt) : start]
            has_header = scaffold.strip() and prompt != self._apply_template(messages[:turn])
            if has_header and text.startswith(prompt):
                start = len(prompt)
        return start, end

    def _end_of_closing(self, text: str, answer_end: int) -> int | None:
        """Where the end token that follows an answer stops, if the template wrote one."""
        closing = self._closing()
        if closing and text.startswith(closing, answer_end):
            return answer_end + len(closing)
        # Some templates close the last answer and the earlier ones differently.
        token = self._special.search(text, answer_end)
        if token is None or text[answer_end : token.start()].strip():
            return None
        return token.end() if closing or token.group() == self.tokenizer.eos_token else None

    def _closing(self) -> str:
        """What the template writes after a last answer, up to its end token; or nothing."""
        if self._known_closing is None:
            exchange = [
                Message(role="user", content="?"),
                Message(role="assistant", content=_PLACEHOLDER),
            ]
            tail = self._apply_template(exchange).partition(_PLACEHOLDER)[2]
            token = self._special.search(tail)
            self._known_closing = tail[: token.end()] if token else ""
        return self._known_closing

    def _added_eos(self) -> str:
        eos = self._eos()
        notice(f"the chat template puts no end token after an answer, so {eos!r} is added")
        return eos

    def _eos(self) -> str:
        if not self.tokenizer.eos_token:
            raise ModelError("the tokenizer has no eos_token, so the model cannot learn to stop")
        return str(self.tokenizer.eos_token)

    def _apply_template(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        template, prefix = None, ""
        if not self.tokenizer.chat_template:
            self._eos()
            notice("the tokenizer has no chat template; using 'User: ...' and 'Assistant: ...'")
            template, prefix = DEFAULT_TEMPLATE, self._bos
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except (
            Exception
        ) as error:  # A template is a program of the model's, and may raise anything.
            raise DataError(f"the model's chat template refuses it: {error}") from None
        return prefix + text


def _shared_length(expected: str, text: str) -> int:
    if text.startswith(expected):
        return len(expected)
    pairs = enumerate(zip(expected, text, strict=False))
    return next((index for index, (left, right) in pairs if left != right), len(text))
