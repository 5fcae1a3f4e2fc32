"""Renders rows as the model's text, with the characters to train on."""

from dataclasses import dataclass
from typing import Any

from lorapass.data.answers import locate_answer
from lorapass.data.conversations import Conversation, Message, Row, is_trained
from lorapass.data.fitting import Fitter
from lorapass.data.rewrites import NOTES
from lorapass.data.template import Template
from lorapass.errors import DataError
from lorapass.notices import notice

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    """A row as the model sees it, special tokens included, and the spans of it that are trained."""

    text: str
    spans: tuple[Span, ...]
    notes: tuple[str, ...] = ()  # how the row was changed to fit the template

    @property
    def trained(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def cut(self, length: int) -> "Rendered":
        spans = tuple((start, min(end, length)) for start, end in self.spans if start < length)
        return Rendered(self.text[:length], spans, self.notes)


class ChatFormat:
    """A tokenizer's way of writing conversations. Training and generation share it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = Template(tokenizer)
        self._fitter = Fitter(self._template.write)
        self.special_ids = tokenizer.convert_tokens_to_ids(self._template.special_tokens)

    def render(self, row: Row) -> Rendered:
        if isinstance(row, str):
            return self._render_text(row)
        try:
            return self._render_conversation(*self._fitted(row))
        except DataError:
            # A template that takes tools may still fail on these, such as one with no description.
            if not row.uses_tools:
                raise
        return self._render_conversation(*self._fitted(row, tools_as_text=True))

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the model writes the next answer."""
        row, _ = self._fitted(Conversation(messages))
        return self._template.write(row, add_generation_prompt=True)

    def end_token_ids(self) -> list[int]:
        """The tokens at which an answer stops."""
        closing = self._template.special.findall(self._template.closing)
        tokens = {*closing, self.tokenizer.eos_token} - {None}
        return sorted(self.tokenizer.convert_tokens_to_ids(token) for token in tokens)

    def _render_text(self, text: str) -> Rendered:
        bos, eos = self._template.bos, self._template.eos
        text = bos + text.removeprefix(bos).removesuffix(eos) + eos
        return Rendered(text, ((len(bos), len(text)),))

    def _fitted(
        self, row: Conversation, tools_as_text: bool = False
    ) -> tuple[Conversation, tuple[str, ...]]:
        recipe = self._fitter.recipe(row, tools_as_text)
        if recipe is None:
            return row, ("with a part that the chat template leaves out",)
        notes = []
        for rewrite in recipe:
            row, before = rewrite(row), row
            if row != before and rewrite in NOTES:
                notes.append(f"{NOTES[rewrite]}, to fit the chat template")
        return row, tuple(notes)

    def _render_conversation(self, row: Conversation, notes: tuple[str, ...]) -> Rendered:
        original = self._template.write(row)
        text, copied, spans = "", 0, []
        for turn, message in enumerate(row.messages):
            if message["role"] != "assistant" or not (
                message["content"] or "tool_calls" in message
            ):
                continue
            start, end, has_end_token = locate_answer(self._template, row, turn, original, copied)
            text += original[copied:start]
            answer = original[start:end] + ("" if has_end_token else self._added_eos())
            if is_trained(message):
                spans.append((len(text), len(text) + len(answer)))
            text += answer
            copied = end
        return Rendered(text + original[copied:], tuple(spans), notes)

    def _added_eos(self) -> str:
        eos = self._template.eos
        notice(f"the chat template puts no end token after an answer, so {eos!r} is added")
        return eos
