"""The one form that every layout is read into."""

from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, Self, TypedDict


class Function(TypedDict):
    name: str
    arguments: Any


class ToolCall(TypedDict):
    type: str
    function: Function
    id: NotRequired[str]


class Message(TypedDict):
    """As chat templates take it. The role is system, user, assistant or tool."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    has_null_content: NotRequired[bool]  # the template wants null, and not an empty string
    is_context: NotRequired[bool]  # an assistant turn that is read but not trained


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    # A prompt and a completion that were two strings, so the template may have been applied.
    may_be_rendered: bool = field(default=False, compare=False)

    def with_messages(self, messages: list[Message]) -> Self:
        return replace(self, messages=messages)

    @property
    def uses_tools(self) -> bool:
        calls = (each["role"] == "tool" or "tool_calls" in each for each in self.messages)
        return bool(self.tools) or any(calls)


Row = Conversation | str
"""A conversation, whose assistant turns are trained, or a text that is trained whole."""


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("is_context")
