"""Finds the fewest rewrites with which a template writes every part of a conversation.

A template is tried on the conversation with a marker in place of each part. The result depends
only on the conversation's shape, so it is worked out once for each shape.
"""

import functools
import itertools
from typing import NamedTuple

from lorapass.chat import rewrites
from lorapass.chat.conversations import Conversation, Function, Message, ToolCall
from lorapass.chat.rewrites import NOTES, Rewrite
from lorapass.chat.template import Template
from lorapass.errors import DataError

Recipe = tuple[Rewrite, ...]

_FOR_TURNS: tuple[Recipe, ...] = (
    (),
    (rewrites.alternate,),
    (rewrites.later_system_as_user,),
    (rewrites.later_system_as_user, rewrites.alternate),
    (rewrites.system_as_user,),
    (rewrites.system_as_user, rewrites.alternate),
)
_SPELLINGS = (rewrites.with_call_ids, rewrites.arguments_as_strings, rewrites.with_null_content)


class _Turn(NamedTuple):
    """The shape of a message: all that decides which rewrites it needs."""

    role: str
    has_content: bool = True
    calls: int = 0
    is_context: bool = False
    has_reasoning: bool = False


_USER, _ANSWER, _RESULT = _Turn("user"), _Turn("assistant"), _Turn("tool")
_CALL = _Turn("assistant", has_content=False, calls=1)


class TemplateFallbacks:
    """Rewrites conversations so that one template writes them whole."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._recipe = functools.lru_cache(maxsize=256)(self._find_recipe)

    def fit(
        self, row: Conversation, lists_tools_as_text: bool = False
    ) -> tuple[Conversation, tuple[str, ...]]:
        """The row as the template can take it, and a note on each change."""
        turns = tuple(
            _Turn(
                message["role"],
                bool(message["content"].strip()),
                len(message.get("tool_calls", ())),
                message.get("is_context", False),
                "reasoning_content" in message,
            )
            for message in row.messages
        )
        recipe = self._recipe(turns, bool(row.tools), lists_tools_as_text)
        if recipe is None:
            self._template.write(row)  # Its own refusal says more.
            raise DataError("the model's chat template leaves out a part of it")
        notes = []
        for rewrite in recipe:
            row, before = rewrite(row), row
            if row != before and rewrite in NOTES:
                notes.append(f"{NOTES[rewrite]}, to fit the chat template")
        return row, tuple(notes)

    @functools.cached_property
    def sample_call(self) -> Message | None:
        """An answer that is one call, as the template takes it. None if it writes no calls."""
        if self._for_calls is None:
            return None
        return _applied(self._for_calls, _marked((_USER, _CALL), False)[0]).messages[-1]

    @functools.cached_property
    def _for_calls(self) -> Recipe | None:
        """The rewrites with which the template writes tool calls in its own format."""
        spellings = (each for n in range(4) for each in itertools.combinations(_SPELLINGS, n))
        exchange = (_USER, _CALL, _RESULT, _ANSWER)
        recipe = next((each for each in spellings if self._is_whole(exchange, each)), None)
        if recipe is None:
            return None
        if not self._is_whole((_USER, _CALL._replace(calls=2), _RESULT, _RESULT), recipe):
            recipe = (rewrites.one_call_per_turn, *recipe)
        spoken = _CALL._replace(has_content=True)
        if not self._is_whole((_USER, spoken), recipe, with_text=True):
            return (rewrites.refuse_text_beside_calls, *recipe)
        if not self._is_whole((_USER, spoken._replace(has_reasoning=True)), recipe):
            return (rewrites.text_as_reasoning, *recipe)
        return recipe

    def _find_recipe(
        self, turns: tuple[_Turn, ...], has_tools: bool, lists_tools_as_text: bool
    ) -> Recipe | None:
        as_text: Recipe = (rewrites.tool_list_as_text,)
        listings = [as_text] if lists_tools_as_text else [(), as_text] if has_tools else [()]
        for_calls: Recipe = ()
        if any(turn.calls or turn.role == "tool" for turn in turns):
            own = self._for_calls
            for_calls = (rewrites.tool_calls_as_text,) if own is None else own
        recipes = (for_calls + a + b for a, b in itertools.product(listings, _FOR_TURNS))
        return next((each for each in recipes if self._is_whole(turns, each, has_tools)), None)

    def _is_whole(
        self,
        turns: tuple[_Turn, ...],
        recipe: Recipe,
        has_tools: bool = False,
        with_text: bool = False,
    ) -> bool:
        """Whether, after `recipe`, the template writes each part of such a conversation."""
        row, markers, last_answer = _marked(turns, has_tools, with_text)
        row = _applied(recipe, row)
        text = self._template.probe(*row.messages, tools=row.tools)
        positions = [text.find(marker) for marker in markers]
        # A marker after a key in single quotes is in an object that was printed in Python's way.
        if not text or -1 in positions or any(f"': '{marker}'" in text for marker in markers):
            return False
        # Some templates move the system prompt to the last user turn, which no answer may then see.
        return all(each < positions[last_answer] for each in positions[:last_answer])


def _applied(recipe: Recipe, row: Conversation) -> Conversation:
    return functools.reduce(lambda row, rewrite: rewrite(row), recipe, row)


def _marked(
    turns: tuple[_Turn, ...], has_tools: bool, with_text: bool = False
) -> tuple[Conversation, list[str], int]:
    """The conversation, its markers in order, and the index of the last answer's first marker.

    Reasoning gets no marker, nor as a rule does the text beside a call: later turns may drop them.
    """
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
        if turn.role == "assistant" and (turn.has_content or turn.calls):
            last_answer = len(markers)
        content = "" if not turn.has_content else marker() if with_text or not turn.calls else "S"
        message = Message(role=turn.role, content=content, is_context=turn.is_context)
        if turn.has_reasoning:
            message["reasoning_content"] = "R"
        for _ in range(turn.calls):
            function = Function(name=marker(), arguments={"key": marker()})
            call = ToolCall(type="function", function=function)
            message.setdefault("tool_calls", []).append(call)
        messages.append(message)
    return Conversation(messages, tools), markers, last_answer
