"""Gives an answer's reasoning to a chat template in the form that the template reads."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lorapass.chat.conversations import Message
from lorapass.chat.markers import Escaper
from lorapass.chat.template import ANSWER, REQUEST, Template
from lorapass.errors import DataError

# What stands around reasoning in an answer's text. The last is used unless a template has another.
_FRAMES = (
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<think>\n", "\n</think>\n\n"),
)
_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_THOUGHT = "LORAPASS0THOUGHT"
THINKING_MODE = {"enable_thinking": True, "thinking": True}


class _Form(NamedTuple):
    """How reasoning is attached to a message, and the variables under which it is written."""

    attach: Callable[[Message, str], Any] | None  # None if the template writes no reasoning
    variables: dict[str, Any]


class ReasoningFormat:
    """How one template takes reasoning: in a field, as a part, between tags, or not at all.

    `call` is an answer with a tool call as the template takes it, if it takes any.
    """

    def __init__(self, template: Template, call: Message | None) -> None:
        self._template = template
        self._answers = {False: ANSWER, True: call or ANSWER}
        frames = (frame for frame in _FRAMES if frame[1].strip() in template.source)
        self._opening, self._closing = next(frames, _FRAMES[-1])
        opening, closing = self._opening.strip(), self._closing.strip()
        pairs = sorted({("<think>", "</think>"), (opening, closing)})
        self.tags = {tag for pair in pairs for tag in pair}
        # Without its opening tag, a block is one that its prompt had opened.
        self._blocks = [
            re.compile(rf"(?:\s*{start}|(?=(?:(?!{start}).)*?{end}\n))(.*?){end}\s*", re.S)
            for start, end in (map(re.escape, pair) for pair in pairs)
        ]
        self._escape = Escaper(self.tags - {"<think>"})
        prompt, plain = self._probe(ANSWER, THINKING_MODE)
        opened = re.search(rf"{re.escape(opening)}\s*$", prompt)
        self._opened = opened.group() if opened else ""
        # Whether an answer without reasoning gets an empty block.
        self._is_closed = closing in plain.rpartition(REQUEST["content"])[2]
        if self._is_closed and self._opened:
            self._opening, self._closing = self._opened, closing
        self._form = functools.cache(self._find_form)

    def variables(self, messages: list[Message]) -> dict[str, Any]:
        """What puts the template in the mode in which it writes these messages' reasoning."""
        reasoned = (m for m in messages if m["role"] == "assistant" and self._parts(m)[0])
        return {k: v for m in reasoned for k, v in self._form("tool_calls" in m).variables.items()}

    def split_from_text(self, message: Message) -> Message:
        """Move reasoning before a call to its field: a template may take no text beside one."""
        if "tool_calls" not in message or self._form(True).attach == self._inline:
            return message
        thought, content = self._parts(message)
        return message | {"content": content, "reasoning_content": thought} if thought else message

    def history(self, messages: list[Message]) -> list[Message]:
        """The messages for the template, where a later answer follows them."""
        return [self.for_template(message, is_last=False)[0] for message in messages]

    def for_template(self, message: Message, is_last: bool) -> tuple[Message, str]:
        """The message for the template, and what must be put before the answer that it writes."""
        if message["role"] != "assistant":
            return message, ""
        given, (thought, content) = message["content"], self._parts(message)
        attach = self._form("tool_calls" in message).attach
        has_field = "reasoning_content" in message
        plain = message.copy()
        plain.pop("reasoning_content", None)
        if attach == self._inline:
            is_as_needed = not has_field and given.startswith(self._opened)
            if thought is None or is_as_needed:
                return plain, ""
            return self._inline({**plain, "content": content}, thought), ""
        if not (attach or is_last or has_field) and thought and self._closing.strip() in given:
            return plain, ""  # The template cuts it off in its own way.
        # A template would cut the answer at a tag that is only spoken of.
        plain["content"] = self._escape(content)
        if attach or not (thought or (self._opened and thought == "")):
            return attach(plain, self._escape(thought)) if attach and thought else plain, ""
        if self._is_closed and not self._opened:
            raise DataError("it has reasoning, but the model's chat template only writes it empty")
        return plain, self._opening + self._escape(thought) + self._closing

    def _parts(self, message: Message) -> tuple[str | None, str]:
        """The reasoning, from its field or from tags at the head of the content, and the rest."""
        content, given = message["content"], message.get("reasoning_content")
        for block in self._blocks if any(tag in content for tag in self.tags) else ():
            if (match := block.match(content)) and given in (None, match[1].strip()):
                return match[1].strip(), content[match.end() :]
        return given, content

    def _find_form(self, has_calls: bool) -> _Form:
        for attach in (_in_fields, _as_part, self._inline):
            written = []
            for variables in ({}, THINKING_MODE):
                prompt, text = self._probe(attach(self._answers[has_calls], _THOUGHT), variables)
                before, found, _ = text.rpartition(REQUEST["content"])[2].partition(_THOUGHT)
                # Not in a list that was printed whole, nor after an empty block.
                if found and before[-1:] not in ("'", '"') and self._closing.strip() not in before:
                    written.append((not text.startswith(prompt), variables))
            if written:  # at best in a mode whose generation prompt leads to it
                return _Form(attach, min(written, key=lambda each: each[0])[1])
        has_modes = self._probe(ANSWER, {}) != self._probe(ANSWER, THINKING_MODE)
        return _Form(None, THINKING_MODE if has_modes else {})

    def _probe(self, answer: Any, variables: dict[str, Any]) -> tuple[str, str]:
        probe = functools.partial(self._template.probe, REQUEST, variables=variables)
        return probe(asks=True), probe(answer)

    def _inline(self, message: Message, thought: str) -> Any:
        return {**message, "content": self._opening + thought + self._closing + message["content"]}


def _in_fields(message: Message, thought: str) -> Any:
    return {**message, **dict.fromkeys(_FIELDS, thought)}


def _as_part(message: Message, thought: str) -> Any:
    text = [{"type": "text", "text": message["content"]}] * bool(message["content"])
    return {**message, "content": [{"type": "thinking", "thinking": thought}, *text]}
