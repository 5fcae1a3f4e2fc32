import json

import pytest
import transformers
from click.testing import CliRunner

from lorapass.cli.commands.preview import preview
from lorapass.data.examples import load_examples
from lorapass.errors import DataError
from tests.data.samples import USER, assistant, call
from tests.support.checkpoints import END, tiny_tokenizer, write_rows

ROWS = [
    {"question": "Q", "answer": "first " * 9},
    {"question": "Q", "answer": ""},
    {"question": "long " * 30, "answer": "second"},
]
HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e⟧"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaConfig().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path):
    def run(rows, *flags, charset="utf-8"):
        arguments = [str(write_rows(tmp_path / "rows.jsonl", rows)), "--model", str(model), *flags]
        return CliRunner(charset).invoke(preview, arguments, catch_exceptions=False)

    return run


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_lines_are_in_file_order_and_the_counts_go_to_stderr(run):
    result = run(ROWS, "--json")
    first, second = json_lines(result)
    assert first["trained"] == ["first " * 9 + END]
    assert second == {
        "text": f"<|turn|>user\n{'long ' * 30}{END}\n<|turn|>assistant\nsecond{END}\n",
        "trained": ["second" + END],
    }
    assert "2 rows; 1 skipped with nothing to train on" in result.stderr
    assert json_lines(run(ROWS, "--json", "--rows", "1")) == [first]


def test_a_max_length_shows_what_training_keeps(run, tmp_path):
    result = run(ROWS, "--json", "--max-length", "20")
    tokenizer = tiny_tokenizer()
    examples = load_examples(tmp_path / "rows.jsonl", tokenizer, transformers.LlamaConfig(), 20)
    tokens, is_label = examples[0]
    kept = {"text": tokenizer.decode(tokens), "trained": [tokenizer.decode(tokens[is_label])]}
    assert json_lines(result) == [kept]
    assert "1 truncated and 1 skipped" in result.stderr


def test_spans_show_with_and_without_colour(run):
    assert f"assistant\n⟦second{END}⟧" in run(ROWS).stdout
    assert f"\x1b[32m\x1b[1m⟦second{END}⟧\x1b[0m" in run(ROWS, "--color").stdout
    assert f"[[second{END}]]" in run(ROWS, charset="latin-1").stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_row_cannot_steer_the_terminal_or_fake_a_mark(run, flags):
    shown = run([{"question": HOSTILE, "answer": HOSTILE}], *flags).stdout
    assert not set(shown) & set("\x1b\x07\x9b\r\u202e")
    assert shown.count("⟧") == (not flags)


def test_tool_calls_rendered_as_text_are_counted(run, caplog):
    calling = {"messages": [USER, assistant(None, tool_calls=[call("f", "{}")])] * 2}
    result = run([ROWS[0], calling, calling], "--json")
    expected = f'<tool_call>\n{{"name": "f", "arguments": {{}}}}\n</tool_call>{END}'
    assert json_lines(result)[1]["trained"] == [expected] * 2
    assert "2 rows with tool calls or results rendered as text" in caplog.text


def test_the_data_flags_reach_the_reader(run):
    rows = [{"ask": "Q", "say": "A"}]
    result = run(rows, "--json", "--prompt-column", "ask", "--completion-column", "say")
    assert json_lines(result)[0]["trained"] == ["A" + END]
    with pytest.raises(DataError, match="fit no layout"):
        run(rows)


def test_pairs_labels_and_prompts_are_shown_as_their_objective_reads_them(run):
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    labelled = [{"prompt": "Q", "completion": text, "label": text == "A"} for text in "AB"]
    for rows, good, bad in (([pair], "chosen", "rejected"), (labelled, "desirable", "undesirable")):
        lines = json_lines(run(rows, "--json"))
        shown = [(line["verdict"], line["trained"], line.get("trained_against")) for line in lines]
        assert shown == [(good, [f"A{END}"], None), (bad, [], [f"B{END}"])]
    assert "): rejected" in run([pair]).stdout
    assert "): undesirable" in run([{"prompt": "Q", "completion": "A", "label": False}]).stdout
    (prompt,) = json_lines(run([{"prompt": "Q"}], "--json"))
    assert (prompt["text"].endswith(f"Q{END}\n<|turn|>assistant\n"), prompt["trained"]) == (
        True,
        [],
    )
    assert json_lines(run(ROWS[:1], "--json", "--objective", "grpo")) == [prompt]
