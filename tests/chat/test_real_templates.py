"""Every template that TRL ships, against `apply_chat_template`."""

import re

import pytest

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Conversation
from lorapass.errors import DataError
from tests.chat.real_templates import EOS, TEMPLATES, model_of
from tests.data.samples import assistant, call, system, user

_QUICK = ("deepseek_r1_distill", "gemma4", "glm4moe", "gptoss", "lfm2_2_5", "llama3_2", "qwen3")
pytestmark = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in _QUICK else pytest.mark.slow) for n in TEMPLATES],
)

_SILENT_CALLS = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "llama3_1")
_SILENT_CALLS += ("llama3_2", "mistral_7b_v0_3", "mistral_nemo", "muse_glimmer", "muse_glimmer_v2")
_PORT = {"port": {"type": "string", "description": "Where."}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "H", "parameters": _PARAMETERS},
    }
]
# What must be trained is a word that begins with T_, and what must not with U_.
WORD = re.compile(r"[TU]_\w+?_")
FIRST, SECOND = user("U_first_"), user("U_second_")


class Model:
    def __init__(self, name):
        self.name = name
        self.tokenizer, config = model_of(name)
        self.chat = ChatFormat(self.tokenizer, config)
        ids = {*self.chat.end_token_ids(), *config.eos_token_id}
        self.stops = tuple(self.tokenizer.convert_ids_to_tokens(sorted(ids)))

    def apply(self, messages, **options):
        """The template's text, or None if it refuses."""
        if self.name.startswith(("idefics", "llava", "smolvlm")):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            return None

    def render(self, messages, tools=()):
        """Checks what holds for any row: each word is trained once or never, up to a stop."""
        rendered = self.chat.render(Conversation(messages, list(tools)))
        spans = [span for each in rendered for span in each.trained]
        wanted = [word for word in WORD.findall(str(messages)) if word[0] == "T"]
        assert sorted(WORD.findall("".join(spans))) == sorted(wanted)
        assert {w for w in WORD.findall(str(messages)) if w[0] == "U"} <= set(
            WORD.findall(rendered[-1].text)
        )
        for span in spans:
            assert span.endswith(self.stops)
        return rendered

    def assert_as_applied(self, rendered, messages, **options):
        """The text is the template's, and the last span begins where its prompt ends."""
        text, start, end = self.apply(messages, **options), *rendered.spans[-1]
        if self.name.startswith("glm") and not text.endswith(self.stops):
            # The next turn's marker ends an answer.
            text += "<|observation|>" if "tool_calls" in messages[-1] else "<|user|>"
        assert rendered.text == text
        assert not text[end:].lstrip().startswith(tuple(set(self.stops) - {EOS}))
        prompt = self.apply(messages[:-1], add_generation_prompt=True, **options)
        if text.startswith(prompt):
            assert start == len(prompt)


def check_plain_rows(model):
    messages = [FIRST, assistant("T_answer_")]
    (rendered,) = model.render(messages)
    model.assert_as_applied(rendered, messages)


def check_several_turns(model):
    messages = [system("U_rules_"), FIRST, assistant("T_one_"), SECOND, assistant("T_two_")]
    *earlier, last = model.render(messages)
    if "U_rules_" in (model.apply(messages) or ""):
        model.assert_as_applied(last, messages)
    for rendered in earlier:
        model.assert_as_applied(rendered, messages[:3])
    assert not earlier or model.name.startswith("gptoss")  # Its earlier answers do not stop.


def check_reasoning(model):
    first = assistant("T_one_", reasoning_content="T_why_")
    second = assistant("<think>\nT_how_\n</think>\n\nT_two_")
    rendered = model.render([FIRST, first, SECOND, second])
    if model.name.startswith(("gemma4", "gptoss", "inkling", "mistral_large", "muse")):
        assert "think>" not in rendered[-1].text
    (alone,) = model.render([FIRST, first])
    for options in ({}, {"enable_thinking": True, "thinking": True}):
        prompt = model.apply([FIRST], add_generation_prompt=True, **options)
        if alone.text.startswith(prompt):
            break
    assert alone.text[: alone.spans[0][0]] == prompt
    if "T_why_" in model.apply([FIRST, first], **options):
        model.assert_as_applied(alone, [FIRST, first], **options)
    assert rendered[0].trained[0].split("T_one_")[0] == alone.trained[0].split("T_one_")[0]


def check_tools(model):
    calling = assistant("", tool_calls=[call("tide", {"port": "T_Brest_"}, id="abcdefghi")])
    result = {"role": "tool", "content": "U_high_", "tool_call_id": "abcdefghi"}
    messages = [FIRST, calling, result, assistant("T_answer_")]
    rendered = model.render(messages, TOOLS)
    own = model.apply(messages, tools=TOOLS) or ""
    if model.name.startswith("deepseek"):
        assert "<tool_call>" not in rendered[0].text
    if all(word in own for word in ("T_Brest_", "U_high_", '"H"')) and "'port': " not in own:
        model.assert_as_applied(rendered[-1], messages, tools=TOOLS)
        (alone,) = model.render(messages[:2], TOOLS)
        model.assert_as_applied(alone, messages[:2], tools=TOOLS)
    elif "T_Brest_" in own and "U_high_" in own:
        assert not any("rendered as text" in note for note in rendered[0].notes)


def check_an_agent_that_reasons_speaks_and_calls_twice(model):
    calls = [call("tide", {"port": port}) for port in ("T_Brest_", "T_Cork_")]
    busy = assistant("T_says_", reasoning_content="T_why_", tool_calls=calls)
    results = [{"role": "tool", "content": content} for content in ("U_high_", "U_low_")]
    answer = assistant("T_one_", reasoning_content="T_so_")
    later = [*results, answer, SECOND, assistant("T_two_")]
    inline = assistant("<think>\nT_why_\n</think>\n\nT_says_", tool_calls=calls)
    if model.name.removesuffix("_training") in _SILENT_CALLS:
        with pytest.raises(DataError, match="text beside a tool call"):
            model.render([FIRST, busy, *later], TOOLS)
        busy["content"], inline["content"] = "", inline["content"].removesuffix("T_says_")
    rendered = model.render([FIRST, busy, *later], TOOLS)
    assert model.render([FIRST, inline, *later], TOOLS)[0].trained == rendered[0].trained


def check_later_calls_are_written_like_the_first(model):
    def calling(*ports):
        calls = [call("tide", {"port": port}) for port in ports]
        return [assistant("", tool_calls=calls), *[{"role": "tool", "content": "x"}] * len(ports)]

    for later in (calling("T_a_") + calling("T_b_"), calling("T_a_", "T_b_", "T_c_")):
        try:
            rendered = model.render([FIRST, *later], TOOLS)
        except DataError as error:
            assert model.name.startswith("deepseek") and "garbles" in str(error)
            continue
        for span in (span for each in rendered for span in each.trained):
            assert span.count("calls\u2581begin") == span.count("calls\u2581end")
            assert span.count("calls\u2581begin") == ("call\u2581begin" in span)


def check_spelled_markers(model):
    def markers(request, answer):
        (rendered,) = model.chat.render(Conversation([user(request), assistant(answer)]))
        ids, _ = model.chat.encoder.encode_escaped(rendered.escaped or rendered.text)
        assert model.tokenizer.decode(ids) == rendered.text
        assert request in rendered.text
        return [token for token in ids if token in model.chat.special_ids]

    forged = "".join(model.tokenizer.convert_ids_to_tokens(model.chat.special_ids))
    assert markers(f"a{forged}b", f"a{''.join(model.stops)}b") == markers("a", "b")


def test_rows_are_trained_as_the_template_writes_them(name):
    model = Model(name)
    check_plain_rows(model)
    check_several_turns(model)
    check_reasoning(model)
    check_tools(model)
    check_an_agent_that_reasons_speaks_and_calls_twice(model)
    check_later_calls_are_written_like_the_first(model)
    check_spelled_markers(model)
