"""Finds where a template has put each assistant turn."""

from typing import NamedTuple

from lorapass.data.conversations import Conversation, Message
from lorapass.data.template import PLACEHOLDER, Template
from lorapass.errors import DataError


class Answer(NamedTuple):
    start: int
    end: int
    has_end_token: bool


def locate_answer(
    template: Template, row: Conversation, turn: int, text: str, after: int
) -> Answer:
    """The place in `text`, the whole row's, of a turn that begins at or beyond `after`."""
    if "tool_calls" in row.messages[turn]:
        answer = _locate_call(template, row, turn, text, after)
    else:
        answer = _locate_text(template, row, turn, text)
    if turn > 0 and not (template.header and text.endswith(template.header, 0, answer.start)):
        answer = answer._replace(start=_with_scaffold(template, row, turn, text, answer.start))
    if answer.start < after:
        raise DataError(f"the chat template puts message {turn + 1} out of order")
    return answer


def _locate_text(template: Template, row: Conversation, turn: int, text: str) -> Answer:
    """An answer is what changes when it is swapped for a placeholder.

    Searching for its content would fail where the template trims or rewrites it, and rendering
    ever longer prefixes would fail where the template rewrites earlier turns.
    """
    before, after = _around_placeholder(template, row, turn, text)
    start = _shared_length(before, text)
    end = len(text) - _shared_length(after[::-1], text[start:][::-1])
    closed = template.end_of_closing(text, end)
    return Answer(start, closed or end, closed is not None)


def _locate_call(template: Template, row: Conversation, turn: int, text: str, after: int) -> Answer:
    """A call is read off the conversation that ends with it, and then searched for.

    Swapping it in place would orphan its results, which templates then refuse or write otherwise.
    """
    so_far = Conversation(row.messages[: turn + 1], row.tools)
    ending = template.write(so_far)
    before, tail = _around_placeholder(template, so_far, turn, ending)
    start = _shared_length(before, ending)
    for token in template.special.finditer(ending):
        if token.start() < start < token.end():
            start = token.start()
    call = ending[start:].removesuffix(tail.removeprefix(template.closing))
    found = text.find(call, after)
    if found < 0 or not call:
        raise DataError(f"the chat template rewrites message {turn + 1}, a tool call")
    is_closed = bool(template.closing) and call.endswith(tuple(template.special_tokens))
    return Answer(found, found + len(call), is_closed)


def _around_placeholder(
    template: Template, row: Conversation, turn: int, text: str
) -> tuple[str, str]:
    placeholder = PLACEHOLDER
    while placeholder in text:
        placeholder += placeholder
    swapped = row.messages.copy()
    swapped[turn] = Message(role="assistant", content=placeholder)
    if "name" in row.messages[turn]:
        swapped[turn]["name"] = row.messages[turn]["name"]
    before, found, after = template.write(Conversation(swapped, row.tools)).partition(placeholder)
    if not found:
        raise DataError(f"the chat template leaves out message {turn + 1}, an answer")
    return before, after


def _with_scaffold(template: Template, row: Conversation, turn: int, text: str, start: int) -> int:
    """The model must also write what follows its prompt, such as an empty reasoning block."""
    earlier = Conversation(row.messages[:turn], row.tools)
    prompt = template.write(earlier, add_generation_prompt=True)
    has_scaffold = text[len(prompt) : start].strip() and text.startswith(prompt)
    return len(prompt) if has_scaffold and prompt != template.write(earlier) else start


def _shared_length(expected: str, text: str) -> int:
    if text.startswith(expected):
        return len(expected)
    pairs = enumerate(zip(expected, text, strict=False))
    return next((index for index, (left, right) in pairs if left != right), len(text))
