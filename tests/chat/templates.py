"""Model-written chat templates in the styles of well-known families."""

from typing import NamedTuple

SPECIAL_TOKENS = ["<|im_start|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>", "<|stop|>"]
SPECIAL_TOKENS += ["<|user|>", "<|assistant|>", "<|system|>", "[CALLS]"]


class Style(NamedTuple):
    source: str | None
    end: str  # what is trained after an answer
    writes_calls: bool = False


def _each(body, before="", prompt=""):
    asks = "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return before + "{% for m in messages %}" + body + "{% endfor %}" + asks


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


_ALTERNATES = _refuse("(m.role == 'user') != (loop.index0 is even)")
_TAKES_SYSTEM = (
    "{% if messages[0].role == 'system' %}{% set rules = messages[0].content %}"
    "{% set messages = messages[1:] %}{% endif %}"
)
_LISTS_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
_LAST_USER = (
    "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
)
_CHATML_PROMPT = "<|im_start|>assistant\n"

STYLES = {
    "none": Style(None, "<|end|>"),
    "ChatML": Style(
        _each("<|im_start|>{{ m.role }}\n{{ m.content }}<|end|>\n", prompt=_CHATML_PROMPT),
        "<|end|>",
    ),
    "Llama 2": Style(
        _each(
            _ALTERNATES + "{% if m.role == 'user' %}<s>[INST] {% if loop.first and rules %}"
            "<<SYS>>{{ rules }}<</SYS>> {% endif %}{{ m.content | trim }} [/INST]"
            "{% else %} {{ m.content | trim }} <|end|>{% endif %}",
            _TAKES_SYSTEM,
        ),
        " <|end|>",
    ),
    "Llama 3": Style(
        _each(
            "<|head|>{{ m.role }}<|/head|>\n\n{% if m.tool_calls %}"
            + _refuse("m.tool_calls | length > 1")
            + "{{ m.tool_calls[0].function | tojson }}<|eom|>"
            "{% else %}{{ m.content | trim }}<|eot|>{% endif %}",
            "<s>" + _LISTS_TOOLS,
            "<|head|>assistant<|/head|>\n\n",
        ),
        "<|eot|>",
        writes_calls=True,
    ),
    # The system prompt and the tools go with the last user turn, the first only if it ends the row.
    "Mistral": Style(
        _each(
            "{% if m.role == 'user' %}{% if tools and loop.index0 == last.user %}"
            "[TOOLS]{{ tools | tojson }}{% endif %}[INST] {% if loop.last and rules %}{{ rules }} "
            "{% endif %}{{ m.content }}[/INST]{% elif m.tool_calls %}[CALLS]"
            "{% for c in m.tool_calls %}"
            + _refuse("c.id | length != 9")
            + "{{ c.function | tojson }}{% endfor %}<|end|>{% elif m.role == 'tool' %}"
            + _refuse("not loop.previtem.tool_calls and loop.previtem.role != 'tool'")
            + "[RESULT]{{ m.content }}[/RESULT]{% elif m.role == 'assistant' %}"
            " {{ m.content | trim }}<|end|>{% endif %}",
            "<s>" + _TAKES_SYSTEM + _LAST_USER,
        ),
        "<|end|>",
        writes_calls=True,
    ),
    "Gemma": Style(
        _each(
            _refuse("m.role == 'system'")
            + _ALTERNATES
            + "<|head|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
            "{{ m.content | trim }}<|eot|>\n",
            "<s>",
            "<|head|>model\n",
        ),
        "<|eot|>",
    ),
    "Phi": Style(
        _each(
            "{% if m.role in ('user', 'assistant') %}<|{{ m.role }}|>\n{{ m.content }}<|stop|>\n"
            "{% endif %}"
        )
        + "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
        "<|stop|>",
    ),
    "Qwen3": Style(
        _each(
            "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last and "
            "loop.index0 > last.user %}<think></think>{% endif %}{{ m.content }}"
            "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
            "<|end|>\n",
            _LISTS_TOOLS + _LAST_USER,
            _CHATML_PROMPT,
        ),
        "<|end|>",
        writes_calls=True,
    ),
    # Wants arguments as a string, ignores `tools`, and ends the user's turn with the header.
    "DeepSeek": Style(
        _each(
            "{% if m.tool_calls and not m.content %}{% for c in m.tool_calls %}"
            "[CALLS]{{ c.function.name }} {{ c.function.arguments }}{% endfor %}<|end|>"
            "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>"
            "{% else %}<|user|>{{ m.content }}<|assistant|>{% endif %}"
        ),
        "<|end|>",
        writes_calls=True,
    ),
    "Alpaca": Style(_each("### {{ m.role }}:\n{{ m.content }}\n\n"), "<|end|>"),
}
