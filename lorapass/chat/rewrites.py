"""Rewrites of a conversation for templates that would refuse it or drop part of it."""

import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable

from lorapass.chat.conversations import Conversation, Message, is_trained
from lorapass.errors import DataError

Rewrite = Callable[[Conversation], Conversation]


def tool_list_as_text(row: Conversation) -> Conversation:
    """The tool definitions go to the end of the system prompt, as JSON."""
    if not row.tools:
        return row
    tools = _tagged("tools", "\n".join(map(_as_json, row.tools)))
    listing = f"You can call these tools:\n{tools}"
    messages = [Message(role="system", content=listing), *row.messages]
    if row.messages[0]["role"] == "system":
        messages[:2] = [_joined(messages[1], messages[0])]
    return dataclasses.replace(row, messages=messages, tools=[])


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
                text = _tagged("tool_call", _as_json(call["function"]))
                plain = _joined(plain, Message(role="assistant", content=text), "\n")
            messages.append(plain)
        follows_result = message["role"] == "tool"
    return row.with_messages(messages)


def arguments_as_strings(row: Conversation) -> Conversation:
    """Each call's arguments become a JSON string, as OpenAI's API sends them."""
    messages = copy.deepcopy(row.messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _as_json(call["function"]["arguments"])
    return row.with_messages(messages)


def with_call_ids(row: Conversation) -> Conversation:
    """Each call and its result get one id of nine characters, as Mistral's templates insist."""
    messages = copy.deepcopy(row.messages)
    numbers, waiting = itertools.count(1), list[tuple[str | None, str]]()
    for message in messages:
        for call in message.get("tool_calls", ()):
            old = call.get("id")
            call["id"] = old if old and len(old) == 9 else f"call{next(numbers):05}"
            waiting.append((old, call["id"]))
        if message["role"] == "tool" and waiting:
            named = [pair for pair in waiting if pair[0] == message.get("tool_call_id")]
            waiting.remove(pair := (named or waiting)[0])
            message["tool_call_id"] = pair[1]
    return row.with_messages(messages)


def with_null_content(row: Conversation) -> Conversation:
    """A turn of calls gets null as its content, in place of an empty string."""
    null = [m | {"has_null_content": True} if "tool_calls" in m else m for m in row.messages]
    return row.with_messages(null)


def one_call_per_turn(row: Conversation) -> Conversation:
    """Each of several calls becomes a turn, and is followed by its result."""
    messages: list[Message] = []
    rest = row.messages.copy()
    while rest:
        message = rest.pop(0)
        if len(message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", rest))
        del rest[: len(results)]
        for call in message["tool_calls"]:
            named = [each for each in results if each.get("tool_call_id") == call.get("id")]
            messages += [message | {"tool_calls": [call]}, *(named or results)[:1]]
            if results:
                results.remove(messages[-1])
            message = message | {"content": ""}
            message.pop("reasoning_content", None)
        messages += results
    return row.with_messages(messages)


def refuse_text_beside_calls(row: Conversation) -> Conversation:
    """Refuse text beside a call. As a turn of its own, it would teach stopping before a call."""
    if any("tool_calls" in message and message["content"].strip() for message in row.messages):
        raise DataError(
            "it has text beside a tool call, and the model's chat template has no place for that. "
            "Remove the text, or make it the message's reasoning"
        )
    return row


def text_as_reasoning(row: Conversation) -> Conversation:
    """Text beside a call joins its reasoning, for a template that writes only one of them."""
    messages = copy.deepcopy(row.messages)
    for message in messages:
        if "tool_calls" in message and "reasoning_content" in message and message["content"]:
            message["reasoning_content"] += "\n\n" + message["content"]
            message["content"] = ""
    return row.with_messages(messages)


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
    return row.with_messages(messages)


later_system_as_user = functools.partial(system_as_user, keep=1)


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
    return row.with_messages(messages)


# What the counted notice says of a row that a rewrite changed.
NOTES: dict[Rewrite, str] = {
    tool_list_as_text: "with tool definitions written into the system prompt as text",
    tool_calls_as_text: "with tool calls or results rendered as text",
    one_call_per_turn: "with parallel tool calls made one after another",
    text_as_reasoning: "with the text beside a tool call joined to its reasoning",
    system_as_user: "with the system prompt moved into a user turn",
    later_system_as_user: "with a later system message moved into a user turn",
    alternate: "with turns joined, or an empty user turn added, so that roles alternate",
}


def _can_join(first: Message, second: Message) -> bool:
    is_alike = first["role"] == second["role"] != "tool" and is_trained(first) == is_trained(second)
    return is_alike and not ({"tool_calls"} & {*first, *second} or "reasoning_content" in second)


def _joined(first: Message, second: Message, separator: str = "\n\n") -> Message:
    content = separator.join(filter(str.strip, (first["content"], second["content"])))
    return {**first, **second, "content": content}


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
