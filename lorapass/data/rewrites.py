"""Rewrites of a conversation for templates that would refuse it or drop part of it."""

import copy
import json
from collections.abc import Callable
from typing import Any

from lorapass.data.conversations import Conversation, Message

Rewrite = Callable[[Conversation], Conversation]

_TOOLS_INTRODUCTION = "You can call these tools:"


def tool_list_as_text(row: Conversation) -> Conversation:
    if not row.tools:
        return row
    listing = "\n".join([_TOOLS_INTRODUCTION, "<tools>", *map(_json, row.tools), "</tools>"])
    first, *others = row.messages
    if first["role"] == "system":
        return Conversation([_joined(first, Message(role="system", content=listing)), *others])
    return Conversation([Message(role="system", content=listing), *row.messages])


def tool_calls_as_text(row: Conversation) -> Conversation:
    """Calls join the assistant's text, and a run of results becomes one user turn."""
    messages: list[Message] = []
    follows_result = False
    for message in row.messages:
        if message["role"] == "tool":
            result = Message(role="user", content=_tagged("tool_response", message["content"]))
            messages.append(_joined(messages.pop(), result, "\n") if follows_result else result)
        else:
            plain = message.copy()
            for call in plain.pop("tool_calls", []):
                text = _tagged("tool_call", _json(call["function"]))
                plain = _joined(plain, Message(role="assistant", content=text), "\n")
            messages.append(plain)
        follows_result = message["role"] == "tool"
    return Conversation(messages, row.tools)


def arguments_as_strings(row: Conversation) -> Conversation:
    """Some templates take a call's arguments as OpenAI's API sends them, already in JSON."""
    messages = copy.deepcopy(row.messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _as_string(call["function"]["arguments"])
    return Conversation(messages, row.tools)


def system_as_user(row: Conversation, keep: int = 0) -> Conversation:
    """Each system message but the first `keep` messages opens the user turn that follows it."""
    messages = row.messages[:keep]
    follows_system = False
    for message in row.messages[keep:]:
        is_system = message["role"] == "system"
        if is_system:
            message = Message(role="user", content=message["content"])
        if follows_system and message["role"] == "user":
            message = _joined(messages.pop(), message)
        messages.append(message)
        follows_system = is_system
    return Conversation(messages, row.tools)


def later_system_as_user(row: Conversation) -> Conversation:
    return system_as_user(row, keep=1)


def alternate(row: Conversation) -> Conversation:
    """Joins turns of one role. An empty user turn goes before an answer that cannot be joined."""
    messages: list[Message] = []
    for message in row.messages:
        last = messages[-1] if messages else None
        if last and _can_join(last, message):
            message = _joined(messages.pop(), message)
        elif message["role"] == "assistant" and (not last or last["role"] not in ("user", "tool")):
            messages.append(Message(role="user", content=""))
        messages.append(message)
    return Conversation(messages, row.tools)


# What the counted notice says of a row that a rewrite changed.
NOTES: dict[Rewrite, str] = {
    tool_list_as_text: "with tool definitions written into the system prompt as text",
    tool_calls_as_text: "with tool calls or results rendered as text",
    system_as_user: "with the system prompt moved into a user turn",
    later_system_as_user: "with a later system message moved into a user turn",
    alternate: "with turns joined, or an empty user turn added, so that roles alternate",
}


def _can_join(first: Message, second: Message) -> bool:
    is_alike = all(first.get(key) == second.get(key) for key in ("role", "is_context"))
    return is_alike and first["role"] != "tool" and "tool_calls" not in first


def _joined(first: Message, second: Message, separator: str = "\n\n") -> Message:
    content = separator.join(filter(str.strip, (first["content"], second["content"])))
    return {**first, **second, "content": content}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
