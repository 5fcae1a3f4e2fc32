"""Reads lists of messages in the dialects of OpenAI, ShareGPT and their relatives."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from lorapass.data.conversations import Function, Message, ToolCall
from lorapass.data.fields import json_text, list_of, listed, parse_cell, plain_name, string_of
from lorapass.data.other_tasks import refuse_media
from lorapass.data.places import within
from lorapass.data.values import DECODER, check_value, json_kind
from lorapass.errors import DataError, did_you_mean

MAX_MESSAGES = 1000

_CALL = "call"  # a role whose text is a tool call in JSON
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
    _CALL: ("function_call", "tool_call"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train")
_PAIR_KEYS = (("human", "assistant"), ("user", "assistant"), ("user", "bot"), ("input", "output"))
_PART_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "refusal")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video)(_url)?")

Note = Callable[[str], None]


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(plain_name(str(key)) in _ROLE_KEYS for key in value)


def opens_with_message(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def read_messages(value: Any, name: str, note: Note) -> list[Message]:
    entries = list_of(value, name)
    check_message_count(len(entries))
    messages = []
    for number, entry in enumerate(entries, 1):
        with within(f"message {number}"):
            messages += _entry(entry, note)
    return messages


def ends_unanswered(value: Any, name: str) -> bool:
    last = read_messages(list_of(value, name)[-1:], name, lambda what: None)
    return bool(last) and last[-1]["role"] != "assistant"


def check_message_count(count: int) -> None:
    if count > MAX_MESSAGES:
        raise DataError(f"{count:,} messages are more than the limit of {MAX_MESSAGES:,}")


def read_tools(value: Any, name: str) -> list[dict[str, Any]]:
    """Tool definitions, each in OpenAI's {"type": "function", "function": ...} form."""
    tools = []
    for entry in list_of(value, name):
        tool = _object(entry, name)
        json_text(tool, name)
        is_bare = "function" not in tool and "name" in tool
        tools.append({"type": "function", "function": tool} if is_bare else tool)
    return tools


def _entry(entry: Any, note: Note) -> list[Message]:
    if isinstance(entry, list | tuple) and len(entry) == 2:
        entry = {"user": entry[0], "assistant": entry[1]}
    if isinstance(entry, str) and entry.startswith("{"):
        entry = parse_cell(entry, "message")
    if not isinstance(entry, dict):
        raise DataError(f"it must be an object with role and content, but is {json_kind(entry)}")
    fields = {plain_name(str(key)): value for key, value in entry.items()}
    if role_key := _first_key(fields, _ROLE_KEYS):
        return [_message(_role(string_of(fields[role_key], role_key)), fields, note)]
    for request, answer in _PAIR_KEYS:
        if request in fields and answer in fields:
            keys = {"system": "system", "user": request, "assistant": answer}
            return [
                Message(role=role, content=string_of(fields[key], key))
                for role, key in keys.items()
                if role != "system" or fields.get(key)
            ]
    raise DataError(f"'role' is missing; the fields are {listed(entry)}")


def _role(name: str) -> str:
    if plain_name(name) not in _ROLES:
        raise DataError(
            f"the role {name[:40]!r} is not system, user, assistant, tool or another name of these."
            + did_you_mean(name[:40].lower(), _ROLES)
        )
    return _ROLES[plain_name(name)]


def _message(role: str, fields: dict[str, Any], note: Note) -> Message:
    refuse_media(fields)
    calls = _calls(fields.get("tool_calls") or fields.get("function_call") or [])
    if calls and role != "assistant":
        raise DataError(f"only the assistant can call tools, but the role is {role!r}")
    key = _first_key(fields, _CONTENT_KEYS)
    if key is None and not calls:
        key = next((key for key in _CONTENT_KEYS if key in fields), None)
        if key is None:
            raise DataError(f"'content' is missing; the fields are {listed(fields)}")
    if role == _CALL and key:
        role, calls, key = "assistant", _calls(fields[key]), None
    content = fields[key] if key else ""
    if role == "assistant" and isinstance(content, list) and any(map(_is_reasoning, content)):
        thoughts = [{**part, "type": None} for part in content if _is_reasoning(part)]
        fields = {**fields, "reasoning_content": thoughts}
        content = [part for part in content if not _is_reasoning(part)]
    message = Message(role=role, content=read_content(content, key or "content", role))
    if calls:
        message["tool_calls"] = calls
    if role == "tool" and fields.get("tool_call_id"):
        message["tool_call_id"] = string_of(fields["tool_call_id"], "tool_call_id")
    if fields.get("name"):
        message["name"] = string_of(fields["name"], "name")
    if role == "assistant":
        _finish_answer(message, fields, note)
    return message


def _finish_answer(message: Message, fields: dict[str, Any], note: Note) -> None:
    for key in _REASONING_KEYS:
        if fields.get(key) and (reasoning := read_content(fields[key], key, "assistant").strip()):
            message.setdefault("reasoning_content", reasoning)
    for key in _WEIGHT_KEYS:
        if fields.get(key) is not None and not is_weighted(fields[key], key):
            message["is_context"] = True
            note(f"with an assistant turn that is not trained, as its {key!r} asks")


def is_weighted(weight: Any, name: str) -> bool:
    if str(weight).lower() not in ("0", "1", "0.0", "1.0", "false", "true"):
        raise DataError(f"{name!r} must be 0 or 1, but it is {listed([weight])[1:-1]}")
    return str(weight).lower() in ("1", "1.0", "true")


def read_content(value: Any, name: str, role: str) -> str:
    """A string, a text part or a list of them. A tool's result may also be any other value."""
    if value is None and role == "system":
        return ""
    if role == "tool" and not (isinstance(value, str) or holds_parts(value)):
        return json_text(value, name)
    if not isinstance(value, list | dict):
        return string_of(value, name)
    text = ""
    for part in value if isinstance(value, list) else [value]:
        part = _part_text(part, name)
        text += "\n" + part if text[-1:].strip() and part[:1].strip() else part
    return text


def holds_parts(value: Any) -> bool:
    """Whether `value` is a list of a message's parts, and not data that has such keys."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict) or _MEDIA_PARTS.fullmatch(str(part.get("type"))):
            return isinstance(part, dict)
        keys = [key for key in _PART_TEXT_KEYS[:3] if isinstance(part.get(key), str)]
        return bool(keys) and (len(part) == 1 or part.get("type") in _TEXT_PARTS[1:])

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and (
        part.get("type") in _REASONING_PARTS or part.get("thought") is True
    )


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, dict):
        return string_of(part, name)
    refuse_media(part)
    if _MEDIA_PARTS.fullmatch(kind := str(part.get("type"))):
        refuse_media({kind.removeprefix("input_"): kind})
    key = _first_key(part, _PART_TEXT_KEYS)
    if part.get("type") not in _TEXT_PARTS or key is None:
        kind = listed([part["type"]] if "type" in part else part)[1:-1]
        raise DataError(f"{name!r} has a part {kind} with no text, and only text is trained on")
    if (weight := _first_key(part, _WEIGHT_KEYS)) and not is_weighted(part[weight], weight):
        raise DataError(f"a part of {name!r} has a {weight!r} of 0, which only a message may have")
    return string_of(part[key], key)


def _calls(value: Any) -> list[ToolCall]:
    if isinstance(value, str):
        value = parse_cell(value, "tool_calls")
    return [_call(entry) for entry in (value if isinstance(value, list) else [value])]


def _call(entry: Any) -> ToolCall:
    fields = _object(entry, "tool_calls")
    function = _object(fields.get("function") or fields, "function")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        # Templates want an object. Arguments that are not JSON, such as code, stay a string.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = DECODER.decode(arguments)
    check_value(arguments)
    json_text(arguments, "arguments")
    name = string_of(function.get("name"), "name")
    call = ToolCall(type="function", function=Function(name=name, arguments=arguments))
    if fields.get("id") is not None:
        call["id"] = string_of(str(fields["id"]), "id")
    return call


def _object(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_cell(value, name)
    if not isinstance(value, dict):
        raise DataError(f"{name!r} must hold objects, but holds {json_kind(value)}")
    return value


def _first_key(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)
