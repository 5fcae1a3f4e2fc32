"""The one form that every layout is read into."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict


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
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    is_context: NotRequired[bool]  # an assistant turn that is read but not trained


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def uses_tools(self) -> bool:
        calls = (each["role"] == "tool" or "tool_calls" in each for each in self.messages)
        return bool(self.tools) or any(calls)


Row = Conversation | str
"""A conversation, whose assistant turns are trained, or a text that is trained whole."""


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("is_context")
