import functools
import re
import types

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Conversation
from lorapass.errors import DataError
from tests.chat.templates import SPECIAL_TOKENS, STYLES
from tests.data.samples import TOOL, assistant, call, system, user
from tests.support.checkpoints import tiny_tokenizer

each_style = pytest.mark.parametrize("style", STYLES)
TOOL_USE = Conversation(
    [
        system("Rules"),
        user("Rain?"),
        assistant("", tool_calls=[call("weather", {"city": "Oslo"}, id="call_0001")]),
        {"role": "tool", "content": "RESULT", "tool_call_id": "call_0001"},
        assistant("Yes"),
        user("Thanks"),
        assistant("Welcome"),
    ],
    [TOOL],
)


@functools.cache
def chat_of(source):
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    return ChatFormat(tokenizer)


def render(source, row):
    """The row's texts as one: that of the last, and the spans and notes of all."""
    texts = chat_of(source).render(row)
    spans = [span for each in texts for span in each.trained]
    return types.SimpleNamespace(text=texts[-1].text, trained=spans, notes=texts[-1].notes)


def trained(rendered):
    return [span.removeprefix("<think></think>").lstrip(" ") for span in rendered.trained]


@each_style
def test_exactly_the_answers_and_their_end_tokens_are_trained(style):
    source, end, _ = STYLES[style]
    messages = [system("Be a"), user("a"), assistant("a"), user("b"), assistant("user\nb")]
    rendered = render(source, Conversation(messages))
    assert trained(rendered) == ["a" + end, "user\nb" + end]
    assert "Be a" in rendered.text


@each_style
def test_tools_are_written_by_the_template_or_else_as_text_with_a_note(style):
    source, end, writes_calls = STYLES[style]
    rendered = render(source, TOOL_USE)
    first, *others = trained(rendered)
    assert others == ["Yes" + end, "Welcome" + end]
    assert re.fullmatch(
        r'(<\w+>\n?|\[CALLS\]|)[^<]*weather.*{"city": "Oslo"}.*<\|\w+\|>', first, re.S
    )
    assert "RESULT" not in first
    assert all(part in rendered.text for part in ("Rules", "RESULT", "Tells the weather."))
    assert ("<tool_call>" in first) != writes_calls
    assert any("tool calls" in note for note in rendered.notes) != writes_calls


def test_a_template_that_takes_the_row_writes_it_unchanged():
    chat = chat_of(STYLES["Qwen3"].source)
    (rendered,) = chat.render(TOOL_USE)
    own = chat.tokenizer.apply_chat_template(TOOL_USE.messages, [TOOL], tokenize=False)
    assert (rendered.text, rendered.notes) == (own, ())


def test_a_template_that_fails_on_these_very_tools_gets_them_as_text():
    strict = "{% for t in tools or [] %}{{ t.function.parameters.type + '' }}{% endfor %}"
    rendered = render(strict + STYLES["Qwen3"].source, TOOL_USE)
    assert "<tools>" in rendered.text
    assert "<call>" in rendered.trained[0]


def test_a_part_that_no_rewrite_saves_is_refused():
    source = "{% set messages = messages[-2:] %}" + STYLES["ChatML"].source
    row = Conversation([user("a"), assistant("b", is_context=True), user("c"), assistant("d")])
    row.messages[1]["content"] = ""
    with pytest.raises(DataError, match="leaves out"):
        render(source, row)


_KINDS = ["system", "user", "user", "answer", "answer", "context", "call", "calls", "spoken call"]


def _messages(kinds):
    """Each piece of text is a word of its own, which begins with T if it must be trained."""
    for turn, kind in enumerate(kinds):
        if kind in ("system", "user"):
            yield {"role": kind, "content": f"U{turn}x"}
        elif kind == "context":
            yield assistant(f"U{turn}x", is_context=True)
        elif kind == "answer":
            yield assistant(f"T{turn}x")
        else:
            numbers = [f"{turn}{index}" for index in range(1 + (kind == "calls"))]
            calls = [call(f"T{n}0x", {"key": f"T{n}1x"}, id=n.zfill(9)) for n in numbers]
            yield assistant(f"T{turn}x" * (kind == "spoken call"), tool_calls=calls)
            for n in numbers:
                yield {"role": "tool", "content": f"U{n}2x", "tool_call_id": n.zfill(9)}


@each_style
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(kinds=st.lists(st.sampled_from(_KINDS), min_size=1, max_size=6))
def test_any_order_of_turns_is_written_whole_and_trains_only_the_assistant(style, kinds):
    messages = list(_messages(kinds))
    assume({"answer", "call", "calls", "spoken call"}.intersection(kinds))
    if "spoken call" in kinds and style in ("Llama 3", "Mistral", "DeepSeek"):
        with pytest.raises(DataError, match="text beside a tool call"):
            render(STYLES[style].source, Conversation(messages))
        return
    rendered = render(STYLES[style].source, Conversation(messages))
    words = re.findall(r"[TU]\d+x", str(messages))
    last = max(index for index, word in enumerate(words) if word[0] == "T")
    assert set(re.findall(r"[TU]\d+x", rendered.text)) >= set(words[:last])
    spans = "".join(rendered.trained)
    assert re.findall(r"[TU]\d+x", spans) == [word for word in words if word[0] == "T"]
    assert not re.search(r"(?i)assistant|model|user|INST|RESULT|tool_response|head\|", spans)
    assert all(span.endswith("|>") for span in rendered.trained)
