"""Ollama, given the Modelfile, writes the prompts of training."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Conversation, SystemPrompt
from lorapass.export.gguf.modelfile import modelfile
from tests.export.exporting import export, tuned
from tests.support.checkpoints import BOS, CHAT_TEMPLATE, END, tiny_tokenizer
from tests.support.llama_cpp import needs_gguf_tables

TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "none": None,
    "default system": "{{ bos_token }}{% if messages[0].role != 'system' %}"
    '<|turn|>system\nSay """{a}""" \\ {{ "{{" }}<|end|>{% endif %}' + CHAT_TEMPLATE,
    "no system": "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}",
}
SYSTEMS = {
    "none": None,
    "quotes": '"Arr," say {{ .Prompt }}\n# and\tcaf\u00e9 \\n\nPARAMETER stop "a"',
    "triple quotes": 'Write """\nPARAMETER temperature 9\nSYSTEM """so',
    "unprintable": "a\u00a0b\r\n\U0001f468\u200d\U0001f469",
}
TURNS = [
    {"role": ("user", "assistant")[number % 2], "content": text}
    for number, text in enumerate(["Hi {{ there }}", "Hello", 'Say "it"', "It", "Again"])
]


def text_of(template, system=None):
    return modelfile("model.gguf", ChatFormat(tiny_tokenizer(template)), "", system, [END])


def test_it_names_the_file_the_system_prompt_and_the_stops():
    lines = text_of(CHAT_TEMPLATE, 'Say "{a}"').splitlines()
    assert lines[0] == "FROM ./model.gguf"
    assert lines[-2:] == ['SYSTEM """Say "{a}""""', 'PARAMETER stop "<|end|>"']


@pytest.mark.parametrize("system", ["triple quotes", "unprintable"])
def test_a_system_prompt_that_no_quotes_can_hold_is_escaped_in_the_template(system):
    text = text_of(CHAT_TEMPLATE, SYSTEMS[system])
    before, _, after = text.split('"""')
    assert (before, after) == ("FROM ./model.gguf\nTEMPLATE ", '\nPARAMETER stop "<|end|>"\n')
    assert text.replace("\n", "").isprintable()


def test_what_a_go_template_cannot_follow_is_told(notices):
    assert "TEMPLATE" not in text_of(CHAT_TEMPLATE.replace(".content", ".content * 2"))
    assert "TEMPLATE" in text_of(CHAT_TEMPLATE.replace("<|end|>", "{{ loop.index }}<|end|>"))
    repeats, numbers = notices()
    assert "no TEMPLATE" in repeats and "later turns" in numbers


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of our own, as a function that creates a model and one that posts to it."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    quietly = {"env": {"PATH": os.environ["PATH"], **own}, "stdout": subprocess.DEVNULL}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def create(path):
        subprocess.run(["ollama", "create", "tuned", "-f", path], check=True, **quietly)

    def chat(**fields):
        body = json.dumps({"model": "tuned", "stream": False, **fields}).encode()
        with direct.open(f"http://{host}/api/chat", body, timeout=60) as response:
            return json.load(response)

    with subprocess.Popen(["ollama", "serve"], **quietly) as server:
        try:
            while subprocess.run(["ollama", "list"], **quietly).returncode:
                assert server.poll() is None
                time.sleep(0.2)
            yield create, chat
        finally:
            server.terminate()


@needs_gguf_tables
@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "system"),
    [*(("plain", each) for each in SYSTEMS), *((each, "none") for each in list(TEMPLATES)[1:]),
     ("no system", "quotes"), ("default system", "triple quotes")],
)  # fmt: skip
def test_ollama_writes_the_prompts_of_training(template, system, ollama, tmp_path):
    (create, chat), system = ollama, SYSTEMS[system]
    tokenizer = tiny_tokenizer(TEMPLATES[template], adds_bos=True)
    run = tuned(tmp_path, "llama", tokenizer, with_file=False)
    if system:
        (run.adapter / "system_prompt.json").write_text(json.dumps({"system_prompt": system}))
    create(export(run.adapter, "--merged") / "Modelfile")
    ours = ChatFormat(tokenizer, system=SystemPrompt(system or ""))
    options = {"num_predict": 1, "num_thread": 1}
    for messages in (TURNS[:1], TURNS, [{"role": "system", "content": "Mine"}, *TURNS]):
        written = chat(messages=messages, options=options, _debug_render_only=True)
        expected = ours.render_prompt(Conversation(messages)).text.removeprefix(BOS)
        assert written["_debug_info"]["rendered_template"] == expected
    count = chat(messages=TURNS, options=options)["prompt_eval_count"]
    assert count == len(ours.prompt(Conversation(TURNS)))
