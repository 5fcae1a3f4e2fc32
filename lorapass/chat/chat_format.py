"""Renders rows as the model's text, with the characters to train on."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lorapass.chat.answers import CallFrame, read_answer, trained_texts
from lorapass.chat.conversations import (
    Continuation,
    Conversation,
    Message,
    Row,
    SystemPrompt,
    is_trained,
)
from lorapass.chat.images import IMAGE, Image, ImageFormat, RowImages, is_processor
from lorapass.chat.markers import LITERAL, Encoder, Escaper, Span, refuse_reserved
from lorapass.chat.reasoning import ReasoningFormat
from lorapass.chat.template import ANSWER, REQUEST, Template, shared_length
from lorapass.chat.template_fallbacks import TemplateFallbacks
from lorapass.errors import DataError, LorapassError

_TOOL_TAGS = ("<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class Rendered:
    """A row as the model sees it, special tokens included, and the spans of it that are trained."""

    text: str
    spans: tuple[Span, ...]
    notes: tuple[str, ...] = ()  # how the row was changed to fit the template
    escaped: str | None = None  # the text with `LITERAL` in each marker that is only spelled
    images: tuple[tuple[int, Image], ...] = ()  # each with the place at which its tokens begin

    @classmethod
    def of(
        cls,
        escaped: str,
        spans: Sequence[Span],
        notes: tuple[str, ...] = (),
        images: Sequence[tuple[int, Image]] = (),
    ) -> Self:
        """A rendered row, from a text that may hold `LITERAL`, and from places in that text."""
        if LITERAL not in escaped:
            return cls(escaped, tuple(spans), notes, images=tuple(images))
        moved = [
            (a - escaped.count(LITERAL, 0, a), b - escaped.count(LITERAL, 0, b)) for a, b in spans
        ]
        placed = tuple((at - escaped.count(LITERAL, 0, at), image) for at, image in images)
        notes += ("with a special token spelled in a message, which stays text",)
        return cls(escaped.replace(LITERAL, ""), tuple(moved), notes, escaped, placed)

    @property
    def trained(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def cut(self, length: int) -> "Rendered":
        spans = tuple((start, min(end, length)) for start, end in self.spans if start < length)
        images = tuple((at, image) for at, image in self.images if at < length)
        return Rendered(self.text[:length], spans, self.notes, images=images)


class ChatFormat:
    """A tokenizer's way of writing conversations. Training and generation share it.

    `configs` are the model's, which name its end tokens. `day` is the date that a template prints.
    For rows with images, the `tokenizer` is the model's processor, whose template then counts.
    """

    def __init__(
        self,
        tokenizer: Any,
        *configs: Any,
        day: str | None = None,
        system: SystemPrompt | None = None,
    ) -> None:
        self._system = system or SystemPrompt("")
        self._images = ImageFormat(tokenizer) if is_processor(tokenizer) else None
        tokenizer = self._images.tokenizer if self._images else tokenizer
        stated = [getattr(config, "eos_token_id", None) for config in configs]
        listed = (ids if isinstance(ids, list) else [ids] for ids in stated)
        stop_ids = [i for ids in listed for i in ids if i is not None]
        self.tokenizer, self.encoder = tokenizer, Encoder(tokenizer)
        self._template = Template(tokenizer, stop_ids, day)
        self._fallbacks = TemplateFallbacks(self._template)
        self.special_ids = tokenizer.convert_tokens_to_ids(sorted(self._template.specials))

    def render(self, row: Row) -> list[Rendered]:
        """The row's text, or several texts if the template rewrites earlier turns."""
        self._images_of(row)
        if isinstance(row, str):
            return [self._render_text("", row, self._template.bos, self._template.eos)]
        if isinstance(row, Continuation):
            return [self._render_text(row.prompt, row.text, self._template.bos, self._template.eos)]
        if row.may_be_rendered and self._is_prompt(row.messages[0]["content"]):
            _check_rendered(row)
            prompt, answer = (message["content"] for message in row.messages)
            stop = next(iter(self._end_tokens), None) or self._template.eos
            return [self._render_text(prompt, answer, self._chat_bos, stop)]
        escaped = self._escaped(self._system.given_to(row))
        try:
            return self._render_conversation(*self._fallbacks.fit(escaped))
        except DataError:
            # A template that takes tools may still fail on these, such as one with no description.
            if not row.tools:
                raise
        return self._render_conversation(*self._fallbacks.fit(escaped, lists_tools_as_text=True))

    def prompt(self, row: Conversation | Continuation) -> list[int]:
        """The tokens after which the model writes the next answer."""
        prompt = self.render_prompt(row)
        if prompt.escaped:
            return self.encoder.encode_escaped(prompt.escaped)[0]
        encoded = self.tokenizer(prompt.text, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def render_prompt(self, row: Conversation | Continuation) -> Rendered:
        """The text of those tokens."""
        images = self._images_of(row)
        return self._with_images(self._prompt_text(row), (), images, len(images))

    def row_images(self, images: Iterable[Image], where: object = None) -> RowImages:
        """A row's images, as a batch holds them."""
        return RowImages(tuple(images), self._images, where)

    def _prompt_text(self, row: Conversation | Continuation) -> str:
        if isinstance(row, Continuation):
            return self._template.bos + row.prompt.removeprefix(self._template.bos)
        if row.may_be_rendered and self._is_prompt(text := row.messages[0]["content"]):
            _check_rendered(row)
            return self._chat_bos + text.removeprefix(self._chat_bos)
        escaped = self._escaped(self._system.given_to(row))
        try:
            return self._write_prompt(self._fallbacks.fit(escaped)[0])
        except DataError:
            if not row.tools:
                raise
        return self._write_prompt(self._fallbacks.fit(escaped, lists_tools_as_text=True)[0])

    def end_token_ids(self) -> list[int]:
        """The tokens at which an answer or a tool call stops."""
        tokens = {*self._end_tokens, self.tokenizer.eos_token} - {None}
        return sorted(map(self.tokenizer.convert_tokens_to_ids, tokens))

    def printed_day(self) -> str | None:
        """The date, if the template prints one."""
        return self._template.day

    def own_template(self) -> str | None:
        """The template that lorapass uses for a tokenizer that has none."""
        return self._template.default

    def _write_prompt(self, row: Conversation) -> str:
        history = self._reasoning.history(row.messages)
        return self._template.write(row.with_messages(history), add_generation_prompt=True)

    def _render_text(self, prompt: str, text: str, bos: str, stop: str) -> Rendered:
        whole = bos + (prompt + text).removeprefix(bos)
        start = len(whole) - len(text) if prompt else len(bos)
        stops = (stop, self._template.eos, *(() if self._template.default else self._end_tokens))
        if whole.rstrip().endswith(stops):
            stop = ""
        end = len(whole + stop) if stop else len(whole.rstrip())
        if self._images and self._images.placeholder in whole:
            raise DataError(f"its text spells {self._images.placeholder!r}, but it has no image")
        return Rendered(whole + stop, ((start, end),))

    def _render_conversation(self, row: Conversation, notes: tuple[str, ...]) -> list[Rendered]:
        variables = self._reasoning.variables(row.messages)
        row = dataclasses.replace(row, variables=variables | row.variables)
        texts = trained_texts(self._template, self._reasoning, self._call_frame, row)
        if variables:
            notes += ("trained in the chat template's thinking mode, as for generate --thinking",)
        if len(texts) > 1:
            notes += ("trained as several rows, as the chat template rewrites earlier turns",)
        # The last text has all that precedes the last trained answer. Others end earlier.
        last = max(
            (turn for turn, message in enumerate(row.messages) if is_trained(message)), default=0
        )
        seen = sum(message["content"].count(IMAGE) for message in row.messages[:last])
        return [
            self._with_images(each.text, each.spans, row.images, seen * (each is texts[-1]), notes)
            for each in texts
        ]

    def _images_of(self, row: Row) -> tuple[Image, ...]:
        images = row.images if isinstance(row, Conversation) else ()
        if images and self._images is None:
            raise DataError(
                "it has an image, but the model reads none, or its processor is missing. If the "
                "text stands alone, remove the image"
            )
        return images

    def _with_images(
        self,
        text: str,
        spans: Sequence[Span],
        images: Sequence[Image],
        least: int,
        notes: tuple[str, ...] = (),
    ) -> Rendered:
        """The text with the tokens of its images: the first of the row, and at `least` so many."""
        if self._images is None:
            return Rendered.of(text, spans, notes)
        whole, *rest = text.split(placeholder := self._images.placeholder)
        if not least <= len(rest) <= len(images):
            raise DataError(
                f"the model's chat template writes {placeholder!r} {len(rest)} times for its "
                f"{len(images)} images"
            )
        images, placed = images[: len(rest)], []
        tokens = self._images.texts_for(images) if images else []
        for image, own, following in zip(images, tokens, rest, strict=True):
            at, added = len(whole), len(own) - len(placeholder)
            spans = [(a + added, b + added) if a > at else (a, b) for a, b in spans]
            placed.append((at, image))
            whole += own + following
        return Rendered.of(whole, spans, notes, placed)

    def _is_prompt(self, text: str) -> bool:
        """Whether the template has been applied: a marker opens `text`, and a header ends it."""
        opening, ending = self._template.marker.match(text), self._template.generation_prompt
        if not opening or opening.group() in self._end_tokens:
            return False
        header = ending[: shared_length(ending, self._template.earlier_frame[0])].strip()
        return bool(header) and header in text[-2 * len(ending) - 20 :]

    def _escaped(self, row: Conversation) -> Conversation:
        refuse_reserved([row.messages, row.tools])
        places = sum(each["content"].count(IMAGE) for each in row.messages)
        if row.images and places != len(row.images):
            raise DataError("its system prompt has an image, and so cannot be replaced")
        escape, escape_answer = self._escapers
        messages = escape(row.messages)
        for message, original in zip(messages, row.messages, strict=True):
            if message["role"] == "assistant":
                message["content"] = escape_answer(self._unended(original["content"]))
        messages = list(map(self._reasoning.split_from_text, messages))
        return dataclasses.replace(row, messages=messages, tools=escape(row.tools))

    def _unended(self, answer: str) -> str:
        """The answer without the end token that data for another trainer has attached."""
        for token in filter(None, (*self._end_tokens, self.tokenizer.eos_token)):
            rest, found, after = answer.rpartition(token)
            # After a space, it is a word of the answer.
            if found and rest.strip() and not rest.endswith(" ") and not after.strip():
                return rest
        return answer

    @functools.cached_property
    def _chat_bos(self) -> str:
        """The BOS token, if the template writes it."""
        bos = self.tokenizer.bos_token or ""
        return bos * self._template.probe(REQUEST).startswith(bos)

    @functools.cached_property
    def _reasoning(self) -> ReasoningFormat:
        return ReasoningFormat(self._template, self._fallbacks.sample_call)

    @functools.cached_property
    def _call_frame(self) -> CallFrame:
        call = self._fallbacks.sample_call
        return CallFrame.of(self._template, call) if call else CallFrame()

    @functools.cached_property
    def _sample_answers(self) -> list[str]:
        """What the model writes, up to its end token, for a plain answer and for a tool call."""
        samples = []
        for message in filter(None, (ANSWER, self._fallbacks.sample_call)):
            try:
                answer = read_answer(
                    self._template, self._call_frame, Conversation([REQUEST, message])
                )
            except LorapassError:
                continue
            samples.append(answer.text[answer.start : answer.end] + answer.lacking)
        return samples

    @functools.cached_property
    def _end_tokens(self) -> list[str]:
        found = map(self._template.marker.findall, self._sample_answers)
        return [tokens[-1] for tokens in found if tokens]

    @functools.cached_property
    def _escapers(self) -> tuple[Escaper, Escaper]:
        """One for any text, and one for answers, which keep the tags that the model writes."""
        template, find = self._template, self._template.marker.findall
        system = Message(role="system", content="S")
        plain = template.probe(REQUEST, ANSWER, REQUEST) + template.probe(system, REQUEST)
        tags = {*find(" ".join(self._reasoning.tags)), *_TOOL_TAGS}
        framing = {*find(plain), *self._end_tokens} - tags
        tags |= set(find("".join(self._sample_answers))) - framing
        piped = {t for t in find(template.source) if "|" in t or "\uff5c" in t}
        markers = template.specials | framing | piped
        markers |= {self._images.placeholder} if self._images else set()
        return Escaper(markers), Escaper(markers - tags)


def _check_rendered(row: Conversation) -> None:
    """Refuse a row whose prompt is rendered, if it has parts that only the template could write."""
    prompt, last = row.messages[0]["content"], row.messages[-1]
    functions = (tool.get("function") for tool in row.tools)
    names = (str(each.get("name", "")) for each in functions if isinstance(each, dict))
    if missing := next((name for name in names if name not in prompt), None):
        lost = f"tool {missing[:40]!r}"
    elif last.get("reasoning_content", "") not in last["content"]:
        lost = "reasoning"
    elif last.get("tool_calls"):
        lost = "tool calls"
    else:
        return
    raise DataError(
        f"its prompt is already rendered, so no template would write its {lost}. Give the request "
        "as plain text, or write that part into the row's text as the model would"
    )
