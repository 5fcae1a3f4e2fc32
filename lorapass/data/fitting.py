"""Finds the fewest rewrites with which a template writes every part of a conversation.

A template is tried on the conversation with a marker in place of each part. The result depends
only on the conversation's shape, so it is worked out once for each shape.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lorapass.data import rewrites
from lorapass.data.conversations import Conversation, Function, Message, ToolCall
from lorapass.data.rewrites import Rewrite
from lorapass.errors import DataError

Recipe = tuple[Rewrite, ...]

_ALL_AS_TEXT: Recipe = (rewrites.tool_list_as_text, rewrites.tool_calls_as_text)
_FOR_TURNS: tuple[Recipe, ...] = (
    (),
    (rewrites.alternate,),
    (rewrites.later_system_as_user,),
    (rewrites.later_system_as_user, rewrites.alternate),
    (rewrites.system_as_user,),
    (rewrites.system_as_user, rewrites.alternate),
)


class _Turn(NamedTuple):
    role: str
    has_content: bool
    is_context: bool
    call_ids: tuple[int, ...]  # their lengths, which some templates check
    result_id: int


class Fitter:
    def __init__(self, write: Callable[[Conversation], str]) -> None:
        self._write = write
        self._recipe = functools.lru_cache(maxsize=256)(self._find_recipe)

    def recipe(self, row: Conversation, tools_as_text: bool = False) -> Recipe | None:
        """None if the template refuses or drops something however the row is rewritten."""
        turns = tuple(
            _Turn(
                message["role"],
                bool(message["content"].strip()),
                message.get("is_context", False),
                tuple(len(call.get("id", "")) for call in message.get("tool_calls", ())),
                len(message.get("tool_call_id", "")),
            )
            for message in row.messages
        )
        return self._recipe(turns, bool(row.tools), tools_as_text)

    def _find_recipe(
        self, turns: tuple[_Turn, ...], has_tools: bool, tools_as_text: bool
    ) -> Recipe | None:
        marked, markers, last_answer = _marked(turns, has_tools)
        for recipe in _recipes(marked.uses_tools, tools_as_text):
            try:
                text = self._write(functools.reduce(lambda row, step: step(row), recipe, marked))
            except DataError:
                continue
            if _is_whole(text, markers, last_answer):
                return recipe
        return None


def _is_whole(text: str, markers: list[str], last_answer: int) -> bool:
    places = [text.find(marker) for marker in markers]
    # A marker in single quotes is in an object that was printed in Python's way.
    if -1 in places or any(f"'{marker}'" in text for marker in markers):
        return False
    # Some templates move the system prompt to the last user turn, which no answer may then see.
    return all(place < places[last_answer] for place in places[:last_answer])


def _recipes(uses_tools: bool, tools_as_text: bool) -> Iterator[Recipe]:
    if not uses_tools:
        yield from _FOR_TURNS
        return
    for listing in () if tools_as_text else ((), (rewrites.tool_list_as_text,)):
        for calls in ((), (rewrites.arguments_as_strings,)):
            yield from ((*listing, *turns, *calls) for turns in _FOR_TURNS)
    yield from ((*_ALL_AS_TEXT, *turns) for turns in _FOR_TURNS)


def _marked(turns: tuple[_Turn, ...], has_tools: bool) -> tuple[Conversation, list[str], int]:
    """The conversation, its markers in order, and the index of the last answer's first marker."""
    markers: list[str] = []

    def marker() -> str:
        markers.append(f"LORAPASS{len(markers)}PART")
        return markers[-1]

    tools = []
    if has_tools:
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"name": marker(), "description": "A tool.", "parameters": parameters}
        tools.append({"type": "function", "function": tool})
    messages, last_answer = [], 0
    for turn in turns:
        if turn.role == "assistant" and (turn.has_content or turn.call_ids):
            last_answer = len(markers)
        message = Message(role=turn.role, content=marker() if turn.has_content else "")
        if turn.is_context:
            message["is_context"] = True
        if turn.result_id:
            message["tool_call_id"] = "a" * turn.result_id
        for length in turn.call_ids:
            function = Function(name=marker(), arguments={"key": marker()})
            call = ToolCall(type="function", function=function)
            if length:
                call["id"] = "a" * length
            message.setdefault("tool_calls", []).append(call)
        messages.append(message)
    return Conversation(messages, tools), markers, last_answer
