"""Turns each record of a file into conversations or a text, by its layout."""

import contextlib
import difflib
import math
from collections.abc import Set
from decimal import Decimal
from pathlib import Path
from typing import Any

from lorapass.chat.conversations import Conversation, Message
from lorapass.data import values
from lorapass.data.image_sources import find_image
from lorapass.data.layouts import images, other_tasks
from lorapass.data.layouts import messages as chats
from lorapass.data.layouts.choices import choices_text
from lorapass.data.layouts.detect import OPTIONAL, RowLayout, detect_layout, known_fields
from lorapass.data.layouts.messages import (
    Note,
    holds_parts,
    is_weighted,
    read_content,
    read_messages,
)
from lorapass.data.locations import RowLocation
from lorapass.data.options import DataOptions, flag_of
from lorapass.data.row_kinds import DataRow, RowKind
from lorapass.data.values import is_blank, json_type, list_of, listed, plain_name, string_of
from lorapass.errors import DataError, did_you_mean
from lorapass.notices import notice

_WEIGHT, _VARIABLES = "loss_weight", "chat_template_kwargs"
_MAX_LISTED_FIELDS = 100

Record = dict[str, Any]


class RecordReader:
    """Reads the records of one source, in order, as answers or texts to imitate.

    The reader of another kind of rows has its own `_detect` and `_rows`.
    """

    def __init__(self, options: DataOptions) -> None:
        self.fields = known_fields(options)
        self.folder: Path | None = Path()  # where the paths of the current file's images begin
        self._options = options
        self._layout: RowLayout | None = None
        self._named = set(map(plain_name, options.columns().values()))
        self._first_types: dict[str, str] = {}  # of the fields that have had a value
        self._first_names: list[str] = []
        self._unmet = options.columns()  # the flags whose column no row has had
        self._unused: set[str] = set()
        self._inputs: set[str] = set()  # the fields that have followed a request

    def read(self, value: Any, location: RowLocation, note: Note) -> list[DataRow]:
        """The rows of one record. `note` counts a change that was made to it."""
        record, is_first = self._record(value), self._layout is None
        self._unmet = {k: name for k, name in self._unmet.items() if plain_name(name) not in record}
        if is_first:
            self._first_names = [name[:40] for name in list(record)[:_MAX_LISTED_FIELDS]]
            self.check_flags(may_come_later=("input_column", "system_column"))
        for name, each in record.items():
            if each is not None and (name in self.fields or name in OPTIONAL):
                self._first_types.setdefault(name, json_type(each))
        layout = self._layout = self._detect(record)
        for name in layout.required:
            if name not in record:
                raise DataError(f"{name!r} is missing; the fields are {listed(record)}")
        self._check_unused(record, layout, location, is_first)
        self._inputs.update(layout.inputs)
        if layout.prompt in self._inputs:
            note(f"with no request but its {layout.prompt!r}, which follows one in other rows")
        return self._rows(record, layout, note)

    def _detect(self, record: Record) -> RowLayout:
        return detect_layout(record, self._options, self._layout)

    def _rows(self, record: Record, layout: RowLayout, note: Note) -> list[DataRow]:
        if layout.text:
            is_trained = is_blank(record.get(_WEIGHT)) or is_weighted(record[_WEIGHT], _WEIGHT)
            return [self._string(record, layout.text, note)] if is_trained else []
        if layout.completion != "instances":
            return [self._conversation(record, layout, note)]
        # Self-Instruct keeps an instruction once, with a list of inputs and outputs.
        layout = RowLayout(
            prompt=layout.prompt, inputs=("input",), completion="output", images=layout.images
        )
        instances = list_of(record["instances"], "instances") or [{}]
        rows = (record | {"output": None} | values.dict_of(e, "instances") for e in instances)
        return [self._conversation(each, layout, note) for each in rows]

    def check_flags(self, may_come_later: tuple[str, ...] = ()) -> None:
        """Refuse a flag that names a column which no row has had, and say which is nearest."""
        for field, name in self._unmet.items():
            if field not in may_come_later:
                raise DataError(
                    f"{flag_of(field)} {name} names none of the fields {listed(self._first_names)}."
                    + did_you_mean(name, self._first_names)
                )

    def _record(self, value: Any) -> Record:
        return record_of(value, self.fields)

    def _check_unused(
        self, record: Record, layout: RowLayout, location: RowLocation, is_first: bool
    ) -> None:
        """Refuse a field that changes what the row means. Name any other when it is first met."""
        unused = layout.unused_of(record | {_WEIGHT: None, _VARIABLES: None})
        if not self._options.text_column:
            other_tasks.refuse_media(unused, has_images=bool(layout.images))
        if not layout.text and self._options.kind is RowKind.ANSWERS:
            other_tasks.refuse_false_answer(unused, layout.has_class_label)
        new = [name for name in unused if name not in self._unused]
        for name in () if is_first or layout.text else new:
            absent = [other for other in OPTIONAL if is_blank(record.get(other))]
            absent = [other for other in absent if abs(len(other) - len(name)) < 2]
            meant = difflib.get_close_matches(name[:40], absent, n=1, cutoff=0.8)
            if meant and meant != [name] and isinstance(unused[name], str | list):
                raise DataError(f"no earlier row has {name!r}. Did you mean {meant[0]!r}?")
        if new and len(self._unused) < _MAX_LISTED_FIELDS:
            self._unused.update(new)
            where = location.file if is_first else location
            has_classes = layout.text and not {*other_tasks.CLASS_LABELS, "target"}.isdisjoint(new)
            caveat = ". The model learns to write the text: no classifier is learnt"
            fate = "not in the prompt" if self._options.kind is RowKind.PROMPTS else "not used"
            notice(f"{where}: {layout}; {fate}: {listed(new)}{caveat if has_classes else ''}")

    def _conversation(self, record: Record, layout: RowLayout, note: Note) -> Conversation:
        if layout.messages:
            messages = read_messages(record[layout.messages], layout.messages, note)
        else:
            messages = self._exchange(record, layout, note)
        return self._framed(messages, record, layout, note)

    def _framed(
        self, messages: list[Message], record: Record, layout: RowLayout, note: Note
    ) -> Conversation:
        """The messages with the record's weights, history, system prompt, tools and images."""
        _apply_weights(messages, record.get(_WEIGHT))
        if layout.history and not is_blank(record[layout.history]):
            history = read_messages(record[layout.history], layout.history, note)
            _apply_weights(history, 0 if layout.completion == "completion" else None)
            messages = history + messages
        system = self._optional_string(record, layout.system, note)
        if system and Message(role="system", content=system) not in messages[:1]:
            messages.insert(0, Message(role="system", content=system))
        chats.check_message_count(messages)
        images.place_images(messages, images.sources_in(record, layout.images))
        messages, sources = images.without_images(messages)
        tools, variables = record.get(layout.tools or ""), record.get(_VARIABLES)
        variables = {} if is_blank(variables) else values.dict_of(variables, _VARIABLES)
        values.as_text(variables, _VARIABLES)  # A template may print them.
        is_lone_request = len(messages) == (2 if layout.completion else 1) and not sources
        return Conversation(
            messages,
            [] if is_blank(tools) else chats.read_tools(tools, str(layout.tools)),
            variables,
            may_be_rendered=is_lone_request and isinstance(record.get(layout.prompt or ""), str),
            images=tuple(find_image(source, self.folder) for source in sources),
        )

    def _exchange(self, record: Record, layout: RowLayout, note: Note) -> list[Message]:
        assert layout.prompt and layout.completion
        request = self._turns(record, layout.prompt, "user", note)
        answer = self._turns(record, layout.completion, "assistant", note)
        if answer[: len(request)] == request:  # Preference datasets repeat it in each answer.
            answer = answer[len(request) :]
        if answer and (reasoning := self._optional_string(record, layout.reasoning, note).strip()):
            answer[0].setdefault("reasoning_content", reasoning)
        return self._request(record, layout, answer[0]["content"] if answer else "", note) + answer

    def _request(self, record: Record, layout: RowLayout, answer: str, note: Note) -> list[Message]:
        """The prompt's turns, with its inputs, and its choices in the form that `answer` picks."""
        assert layout.prompt
        request = self._turns(record, layout.prompt, "user", note)
        parts = [self._optional_string(record, name, note) for name in layout.inputs]
        if layout.choices:
            parts.append(choices_text(record, layout.choices, answer))
        if any(parts):
            parts = [request[-1]["content"], *parts]
            request[-1]["content"] = "\n\n".join(filter(str.strip, parts))
        _apply_weights(request, 0)
        return request

    def _turns(self, record: Record, name: str, role: str, note: Note) -> list[Message]:
        value = record[name]
        if chats.is_message(value) and value.keys() & {"content", "value"}:
            value = [value]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            return [Message(role=role, content=string_of(value[0], name))]
        if name == "answers" and isinstance(value, dict) and isinstance(value.get("text"), list):
            note("with a list of answers, of which the first is trained")  # as SQuAD has them
            return [Message(role=role, content=string_of(next(iter(value["text"]), ""), name))]
        if holds_messages(value, name):
            return read_messages(value, name, note)
        if holds_parts(value):
            return read_messages([{"role": role, "content": value}], name, note)
        return [Message(role=role, content=self._string(record, name, note))]

    def _optional_string(self, record: Record, name: str | None, note: Note) -> str:
        if name is None or is_blank(value := record.get(name)):
            return ""
        if isinstance(value, dict) and "parts" in value:
            return read_content(value["parts"], name, "system")
        if holds_parts(value if isinstance(value, list) else [value]):
            return read_content(value, name, "system")
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return string_of("\n\n".join(value), name)
        return self._string(record, name, note)

    def _string(self, record: Record, name: str, note: Note) -> str:
        """The field as text. A number or an object among strings is a broken row."""
        value = record[name]
        if value is None or isinstance(value, str):
            return string_of(value, name)
        type_name = json_type(value)
        if name not in self._named and (
            type_name == "a list" or type_name != self._first_types.get(name)
        ):
            raise DataError(
                f"{name!r} must be a string, but it is {json_type(value)}. To read it as JSON "
                "text, name its column with a flag such as --completion-column"
            )
        note(f"with {type_name} in {name!r}, read as text")
        return str(value) if isinstance(value, Decimal) else values.as_text(value, name)


def record_of(value: Any, fields: Set[str]) -> Record:
    """A row's fields under their plain names. One of `fields` may not have two values."""
    if chats.opens_with_message(value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise DataError(f"the row must be an object with fields, but it is {json_type(value)}")
    record: Record = {}
    for key, each in value.items():
        name = plain_name(key)
        # pandas writes NaN for an empty cell.
        each = None if isinstance(each, float) and math.isnan(each) else each
        if record.get(name) is None:
            record[name] = each
        elif name in fields and each not in (None, record[name]):
            raise DataError(f"the field {name!r} appears twice, with different values")
    return record


def _apply_weights(messages: list[Message], weights: Any) -> None:
    """Mark the answers of weight 0. There is one weight, or one for each answer or message."""
    if is_blank(weights := values.parsed(weights, _WEIGHT)):
        return
    if not isinstance(weights, list):
        weights = [weights] * len(messages)
    if len(weights) != len(messages):
        messages = [message for message in messages if message["role"] == "assistant"]
    if len(weights) != len(messages):
        raise DataError(f"{_WEIGHT!r} must have one weight for each message, or for each answer")
    for message, weight in zip(messages, weights, strict=True):
        if message["role"] == "assistant" and not is_weighted(weight, _WEIGHT):
            message["is_context"] = True


def holds_messages(value: Any, name: str) -> bool:
    """Whether `value` is a list of messages, or a string that spells out only such."""
    if isinstance(value, str) and values.holds_list(value):
        with contextlib.suppress(DataError):
            keys = [set(e) if isinstance(e, dict) else set() for e in list_of(value, name)]
            return bool(keys) and all(k in ({"role", "content"}, {"from", "value"}) for k in keys)
    return chats.opens_with_message(value)
