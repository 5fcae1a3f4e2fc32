"""Finds what the model has to write in each assistant turn, and the texts that hold it so.

A turn is read off the conversation that ends with it. A longer conversation trains it only if the
template has left all of that as it was. If not, as where earlier reasoning is dropped, the turn
gets a text of its own.
"""

import contextlib
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from lorapass.chat.conversations import Conversation, Message, is_trained
from lorapass.chat.markers import Span
from lorapass.chat.reasoning import ReasoningFormat
from lorapass.chat.template import ANSWER, REQUEST, Template, shared_length
from lorapass.errors import DataError
from lorapass.notices import notice

_TAG = re.compile(r"<[^<>\s]+>")  # A distilled model's tokenizer has no tokens for these.


@dataclass
class Transcript:
    """A rendered conversation, and the spans of it that are trained."""

    text: str
    spans: list[Span] = field(default_factory=list)


class Answer(NamedTuple):
    """Where an assistant turn stands in the template's text."""

    text: str  # of the conversation that ends with it
    start: int
    end: int
    lacking: str  # the end token, if the template does not write it


class CallFrame(NamedTuple):
    """The tags around a turn of tool calls. DeepSeek's templates write them for only some."""

    opening_tags: frozenset[str] = frozenset()
    closing: str = ""  # if the template writes it only after a second call

    @classmethod
    def of(cls, template: Template, call: Message) -> "CallFrame":
        calls, find = call["tool_calls"], _TAG.findall
        name = calls[0]["function"]["name"]
        one, two = (template.probe(REQUEST, call | {"tool_calls": calls * n}) for n in (1, 2))
        opening = one.rpartition(REQUEST["content"])[2].partition(name)[0]
        one, two = (text.rpartition(name)[2] for text in (one, two))
        of_any_answer = find(template.last_frame[0] + template.generation_prompt)
        tags = frozenset(find(opening)).difference(of_any_answer)
        return cls(tags, two.removeprefix(one) if two.startswith(one) else "")


def trained_texts(
    template: Template, reasoning: ReasoningFormat, frame: CallFrame, row: Conversation
) -> list[Transcript]:
    """The fewest texts in which each trained answer follows the prompt that it will get."""
    history = reasoning.history(row.messages)
    is_unanswered = not is_trained(row.messages[-1])
    texts = [Transcript(template.write(row.with_messages(history)))] if is_unanswered else []
    for turn, message in reversed(list(enumerate(row.messages))):
        # An answer that is only read matters if it must be given an end token.
        is_blank = not (message["content"] or "tool_calls" in message)
        is_open = message["role"] == "assistant" and not is_blank and not template.ending[0]
        if is_trained(message) or is_open:
            last, reasoned = reasoning.for_template(message, is_last=True)
            so_far = row.with_messages([*history[:turn], last])
            answer = read_answer(template, frame, so_far, reasoned)
            if answer.lacking and answer.lacking == template.eos:
                notice(f"the chat template writes no end token, so {template.eos!r} is added")
            # Later turns are asked for after the template's own text, in which a call stays open.
            fits = texts and (not answer.lacking or answer.lacking != frame.closing)
            is_marked = fits and _mark(template, answer, texts[-1], is_trained(message))
            if is_trained(message) and not is_marked:
                texts.append(Transcript(answer.text))
                _mark(template, answer, texts[-1], is_trained=True)
    return [text for text in reversed(texts) if text.spans]


def read_answer(
    template: Template, frame: CallFrame, row: Conversation, reasoned: str = ""
) -> Answer:
    """Find the last message of `row`. `reasoned` is reasoning that the template cannot write."""
    text, prompt = template.write(row), _prompt(template, row)
    start = len(prompt) if prompt and text.startswith(prompt) else _plain_start(template, row, text)
    if reasoned:
        # The prompt may have opened the reasoning.
        opened = next((n for n in range(len(reasoned), 1, -1) if prompt.endswith(reasoned[:n])), 0)
        head = prompt if opened else text[:start]
        text, start = head + reasoned[opened:] + text[start:], len(head)
    stop, trailer = template.ending
    written = text[start:].removesuffix(trailer)
    has_calls = "tool_calls" in row.messages[-1]
    if has_calls or (stop and not written.endswith(stop)):
        written = written.rstrip()
    if not written.removesuffix(stop).strip():
        raise DataError(f"the chat template leaves out message {len(row.messages)}, an answer")
    ends_early = frame.closing and frame.closing in written.removesuffix(frame.closing)
    if has_calls and (ends_early or not all(tag in text[start:] for tag in frame.opening_tags)):
        raise DataError(
            "the model's chat template garbles its tool calls: it does not open and close all of "
            "them as it does the first ones. Give the model a template that does"
        )
    if has_calls and not written.endswith(frame.closing):
        lacking = frame.closing
    elif not stop:
        lacking = template.stop_before("tool" if has_calls else "user")
    else:  # A call may have an end token of its own.
        lacking = "" if written.endswith((stop, *template.specials)) else stop
    return Answer(text, start, start + len(written), lacking)


def _prompt(template: Template, row: Conversation) -> str:
    """The generation prompt for the last message; or nothing."""
    if template.prompts_for_answers and len(row.messages) > 1:
        with contextlib.suppress(DataError):
            return template.write(row.with_messages(row.messages[:-1]), add_generation_prompt=True)
    return ""


def _plain_start(template: Template, row: Conversation, text: str) -> int:
    """Where the last message parts from a plain answer in its place."""
    *earlier, last = row.messages
    plain = ANSWER | {"name": last["name"]} if "name" in last else ANSWER
    before = template.write(row.with_messages([*earlier, plain])).rpartition(ANSWER["content"])[0]
    start = shared_length(before, text)
    split = (m.start() for m in template.marker.finditer(text) if m.start() < start < m.end())
    return next(split, start)


def _mark(template: Template, answer: Answer, into: Transcript, is_trained: bool) -> bool:
    """Mark the answer in a text that holds it in its place. Later answers are marked already."""
    head, start = answer.text[: answer.end], answer.start
    stop, other_stop = template.ending[0], template.marker.match(template.earlier_frame[1])
    differs = stop and head.endswith(stop) and not into.text.startswith(head)
    if differs and other_stop and other_stop.group() in template.stops:
        head = head.removesuffix(stop) + other_stop.group()  # Generation stops at both.
    if not into.text.startswith(head):
        # It is no loss if only the last answer gets, say, an empty reasoning block.
        last, earlier = template.last_frame[0], template.earlier_frame[0]
        # The first half of what they share ends the request, which may also be a tool's result.
        shared = shared_length(last, earlier) // 2
        last, earlier = last[shared:], earlier[shared:]
        if last == earlier or not last or last not in head:
            return False
        start = max(start, head.rindex(last) + len(last))
        before = head[:start].replace(last, earlier)
        head, start = before + head[start:], len(before)
        if not into.text.startswith(head):
            return False
    end = len(head)
    following = into.text[end:]
    if answer.lacking and following.lstrip().startswith(answer.lacking):
        end += following.index(answer.lacking)
    elif answer.lacking:
        into.text = head + answer.lacking + following
        into.spans = [(a + len(answer.lacking), b + len(answer.lacking)) for a, b in into.spans]
    if is_trained:
        into.spans.insert(0, (start, end + len(answer.lacking)))
    return True
