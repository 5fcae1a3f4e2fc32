"""Turns each record of a file into conversations or a text, by its layout."""

import math
from decimal import Decimal
from typing import Any

from lorapass.data.conversations import Conversation, Message, Row
from lorapass.data.fields import holds_list, json_text, list_of, listed, plain_name, string_of
from lorapass.data.json_values import json_kind
from lorapass.data.layouts import Layout, check_named_columns, detect_layout, known_fields
from lorapass.data.messages import (
    Note,
    check_message_count,
    is_message,
    opens_with_message,
    read_content,
    read_messages,
    read_tools,
)
from lorapass.data.options import DataOptions
from lorapass.errors import DataError
from lorapass.notices import notice

_Record = dict[str, Any]


class RecordReader:
    """Reads the records of one source, in order."""

    def __init__(self, source: str, options: DataOptions) -> None:
        self.fields = known_fields(options)
        self._source = source
        self._options = options
        self._layout: Layout | None = None
        self._announced: set[tuple[str, ...]] = set()
        self._named = set(map(plain_name, options.columns().values()))
        self._first_kinds: dict[str, str] = {}

    def read(self, value: Any, note: Note) -> list[Row]:
        record = self._record(value)
        if self._layout is None:
            check_named_columns(value if isinstance(value, dict) else record, self._options)
            self._first_kinds = {name: _kind(each) for name, each in record.items()}
        layout = self._layout = detect_layout(record, self._options, self._layout)
        for name in layout.required:
            if name not in record:
                raise DataError(f"{name!r} is missing; the fields are {listed(record)}")
        self._announce(layout, record)
        if layout.text:
            return [self._string(record, layout.text, note)]
        if layout.completion != "instances":
            return [self._conversation(record, layout, note)]
        return [self._instance(record, each, note) for each in _instances(record)]

    def _record(self, value: Any) -> _Record:
        if opens_with_message(value):
            return {"messages": value}
        if not isinstance(value, dict):
            raise DataError(f"the row must be an object with fields, but it is {json_kind(value)}")
        record: _Record = {}
        for key, each in value.items():
            name = plain_name(key)
            # pandas writes NaN for an empty cell.
            each = None if isinstance(each, float) and math.isnan(each) else each
            if record.get(name) is None:
                record[name] = each
            elif name in self.fields and each not in (None, record[name]):
                raise DataError(f"the field {name!r} appears twice, with different values")
        return record

    def _announce(self, layout: Layout, record: _Record) -> None:
        if tuple(layout.required) not in self._announced:
            self._announced.add(tuple(layout.required))
            used = layout.used
            if unused := [n for n, value in record.items() if n not in used and value is not None]:
                notice(f"{self._source}: {layout}; not used: {listed(unused)}")

    def _instance(self, record: _Record, instance: _Record, note: Note) -> Conversation:
        """Self-Instruct keeps an instruction once, with a list of inputs and outputs."""
        assert self._layout is not None
        layout = Layout(prompt=self._layout.prompt, inputs=("input",), completion="output")
        return self._conversation({**record, "output": None, **instance}, layout, note)

    def _conversation(self, record: _Record, layout: Layout, note: Note) -> Conversation:
        if layout.messages:
            messages = read_messages(record[layout.messages], layout.messages, note)
        else:
            messages = self._exchange(record, layout, note)
        if layout.history and not _is_blank(record[layout.history]):
            messages = read_messages(record[layout.history], layout.history, note) + messages
        system = self._optional_string(record, layout.system, note)
        if system and Message(role="system", content=system) not in messages[:1]:
            messages.insert(0, Message(role="system", content=system))
        check_message_count(len(messages))
        if layout.tools and not _is_blank(record[layout.tools]):
            return Conversation(messages, read_tools(record[layout.tools], layout.tools))
        return Conversation(messages)

    def _exchange(self, record: _Record, layout: Layout, note: Note) -> list[Message]:
        assert layout.prompt and layout.completion
        request = self._turns(record, layout.prompt, "user", note)
        inputs = [self._optional_string(record, name, note) for name in layout.inputs]
        if any(inputs):
            parts = filter(str.strip, (request[-1]["content"], *inputs))
            request[-1]["content"] = "\n\n".join(parts)
        answer = self._turns(record, layout.completion, "assistant", note)
        # Preference datasets repeat the request at the head of each answer.
        return answer if answer[: len(request)] == request else request + answer

    def _turns(self, record: _Record, name: str, role: str, note: Note) -> list[Message]:
        value = record[name]
        if is_message(value) and "content" in value:
            value = [value]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            return [Message(role=role, content=string_of(value[0], name))]
        if name == "answers" and isinstance(value, dict) and isinstance(value.get("text"), list):
            note("with a list of answers, of which the first is trained")  # as SQuAD has them
            return [Message(role=role, content=string_of(next(iter(value["text"]), ""), name))]
        if _holds_messages(value, name):
            return read_messages(value, name, note)
        return [Message(role=role, content=self._string(record, name, note))]

    def _optional_string(self, record: _Record, name: str | None, note: Note) -> str:
        if name is None or _is_blank(value := record.get(name)):
            return ""
        if isinstance(value, dict) and "parts" in value:
            return read_content(value["parts"], name, "system")
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return string_of("\n\n".join(value), name)
        return self._string(record, name, note)

    def _string(self, record: _Record, name: str, note: Note) -> str:
        """A number or an object is text in a column of such. Among strings it is a broken row."""
        value = record[name]
        if value is None or isinstance(value, str):
            return string_of(value, name)
        kind = _kind(value)
        if name not in self._named and (kind == "a list" or kind != self._first_kinds.get(name)):
            raise DataError(
                f"{name!r} must be a string, but it is {json_kind(value)}. To read it as JSON "
                "text, name its column with a flag such as --completion-column"
            )
        note(f"with {kind} in {name!r}, read as text")
        return str(value) if isinstance(value, Decimal) else json_text(value, name)


def _instances(record: _Record) -> list[_Record]:
    instances = list_of(record["instances"], "instances")
    if not instances or not all(isinstance(each, dict) for each in instances):
        raise DataError("'instances' must hold objects with input and output")
    return instances


def _holds_messages(value: Any, name: str) -> bool:
    if not holds_list(value):
        return False
    try:
        entries = list_of(value, name)
    except DataError:
        return False  # an answer that only begins like a list
    if isinstance(value, list):
        return opens_with_message(entries)
    # A string is an answer in JSON unless it spells out nothing but messages.
    keys = ({"role", "content"}, {"from", "value"})
    return bool(entries) and all(isinstance(e, dict) and set(e) in keys for e in entries)


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "a truth value"
    return "a number" if isinstance(value, Decimal) else json_kind(value)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
