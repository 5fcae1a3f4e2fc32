"""`generate`, `chat`, `evaluate` and `merge`, on what a run has recorded."""

import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from lorapass.api.generate import Answerer
from lorapass.cli.commands import chat
from lorapass.data.batches import collate
from lorapass.data.examples import load_examples
from tests.cli.runs import contents
from tests.support.checkpoints import SUMS, tiny_tokenizer, write_rows

SYSTEM = "Be brief, Jane Doe."
RELEASED = Path(__file__).parents[1] / "release" / "stored"
SHORT = ("--max-new-tokens", 6)


@pytest.fixture(scope="module", autouse=True)
def untraced():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def run(cli, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("using")
    rows = write_rows(folder / "rows.jsonl", [row | {"system": SYSTEM} for row in SUMS])
    result = cli(
        *("train", "--model", checkpoint, "--data", rows, "--out", folder / "run", "--steps", 3),
        *("--lr", 0.01, "--quant", "none", "--precision", "fp32", "--save-every", 3),
    )
    assert "leave that file out of an upload" in result.stderr
    return folder / "run"


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is answered."""
    found, request_of = [], Answerer.request_of

    def watched(answerer, token_ids):
        found.append(tiny_tokenizer().decode(token_ids))
        return request_of(answerer, token_ids)

    monkeypatch.setattr(Answerer, "request_of", watched)
    return found


def test_the_base_and_the_system_prompt_are_those_of_training(cli, checkpoint, run, prompts):
    result = cli("generate", "--adapter", run, *SHORT, "Hi")
    assert f"using the base model {checkpoint}" in result.stderr
    assert f"using the system prompt of training, {SYSTEM!r}" in result.stderr
    cli("generate", "--adapter", run / "checkpoints" / "step-00000003", *SHORT, "Hi")
    for flag in ("Other.", ""):
        assert (
            "system prompt"
            not in cli("generate", "--adapter", run, "--system", flag, *SHORT, "Hi").stderr
        )
    openings = [f"system\n{SYSTEM}", f"system\n{SYSTEM}", "system\nOther.", "user\nHi"]
    assert [text.split("<|")[1].removeprefix("turn|>") for text in prompts] == openings


def test_a_run_in_a_folder_named_checkpoints_is_no_checkpoint(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "checkpoints" / "mine")
    assert repr(SYSTEM) in cli("generate", "--adapter", copy, " ").stderr


def test_one_file_holds_the_system_prompt_and_goes_with_its_run(
    cli, checkpoint, rows, run, tmp_path
):
    assert [name for name, content in contents(run).items() if b"Jane" in content] == [
        "system_prompt.json"
    ]
    copy = shutil.copytree(run, tmp_path / "run")
    cli("train", "--model", checkpoint, "--data", rows, "--out", copy, "--steps", 1, "--overwrite")
    assert not (copy / "system_prompt.json").exists()


def test_a_released_run_finds_its_base_from_any_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("merge", "--adapter", RELEASED / "run", "--out", "merged")
    assert (result.exit_code, f"base model {RELEASED / 'base'}" in result.stderr) == (0, True)
    result = cli("generate", "--adapter", shutil.copytree(RELEASED / "run", "moved"), "Hi")
    assert (result.exit_code, "'base', which is not here" in result.stderr) == (2, True)
    assert "Give --model" in cli("chat").stderr


def test_a_file_is_answered_in_order_as_each_prompt_alone(cli, run, tmp_path):
    texts = ["Hi", "What is it? Be brief, \x1b[2J please.", "Hello there"]
    records = [{"prompt": texts[0]}, {"question": texts[1], "answer": "A"}, {"text": texts[2]}]
    ask = ("generate", "--adapter", run, *SHORT)
    result = cli(*ask, "--prompts", write_rows(tmp_path / "rows.jsonl", records), "--batch-size", 2)
    assert result.stdout.isascii()
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"prompt": text, "answer": cli(*ask, text).stdout_bytes.decode()[:-1]} for text in texts
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [({"prompt": None}, "'prompt' must be"), ({"prompt": "x" * 3000}, "its 3,0")],
)
def test_a_broken_row_is_named_before_any_answer(cli, run, tmp_path, record, cause):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}, record])
    result = cli("generate", "--adapter", run, "--prompts", file)
    assert (result.exit_code, result.stdout, f"row 2 (line 2): {cause}" in result.stderr) == (
        2,
        "",
        True,
    )


def test_top_k_alone_samples(cli, checkpoint):
    ask = ("generate", "--model", checkpoint, *SHORT, "Hi")
    assert cli(*ask, "--top-k", 1).stdout == cli(*ask).stdout != cli(*ask, "--top-k", 50).stdout


def test_chat_keeps_the_turns_until_it_is_reset(cli, run, prompts):
    result = cli("chat", "--adapter", run, *SHORT, stdin="One\r\n\nTwo\n/reset\nThree\n/exit\nFour")
    assert result.exit_code == 0
    words = (SYSTEM, "One", "Two", "Three")
    assert [[word for word in words if f"{word}<" in text] for text in prompts] == [
        [SYSTEM, "One"],
        [SYSTEM, "One", "Two"],
        [SYSTEM, "Three"],
    ]
    assert result.stdout.startswith(cli("generate", "--adapter", run, *SHORT, "One").stdout)
    assert (
        "stdin, line 2: it is not valid UTF-8"
        in cli("chat", "--adapter", run, stdin=b"\n\xff").stderr
    )


def test_ctrl_c_ends_the_answer_and_keeps_the_conversation(cli, run, prompts, monkeypatch):
    pieces = []

    def write(text):
        pieces.append(text)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(chat, "write_result", write)
    result = cli("chat", "--adapter", run, stdin="One\nTwo\n")
    assert (result.exit_code, result.stderr.count("(stopped)")) == (0, 2)
    assert f"One<|end|>\n<|turn|>assistant\n{pieces[0]}" in prompts[1]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_an_answer_cannot_steer_a_terminal(monkeypatch):
    reader, writer = os.openpty()
    with os.fdopen(writer, "w") as terminal, os.fdopen(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stdout", terminal)
        chat.write_result("\x1b[2J\x07")
        assert screen.read(100) == rb"\x1b[2J\x07"


def test_evaluate_gives_the_losses_of_peft(cli, checkpoint, rows, run):
    found = json.loads(cli("evaluate", "--adapter", run, "--data", rows, "--json").stdout)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    examples = load_examples(run.parent / "rows.jsonl", tiny_tokenizer(), base.config)
    batch = collate(examples, range(len(examples)))
    base_loss = base(**batch).loss.item()
    loss = peft.PeftModel.from_pretrained(base, run)(**batch).loss.item()
    assert loss < 0.95 * base_loss
    expected = {"loss": loss, "perplexity": math.exp(loss), "base_loss": base_loss, "rows": 10}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (
        f"base_loss {base_loss:.3f}"[:-1]
        in cli("evaluate", "--adapter", run, "--data", rows).stdout
    )


def test_evaluate_measures_each_side_of_pairs(cli, checkpoint, tmp_path):
    pairs = [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": "No."} for row in SUMS
    ]
    file = write_rows(tmp_path / "pairs.jsonl", pairs)
    ask = ("evaluate", "--model", checkpoint, "--data", file, "--json")
    both = json.loads(cli(*ask).stdout)
    for side, name in [("chosen", "loss"), ("rejected", "rejected_loss")]:
        alone = json.loads(cli(*ask, "--completion-column", side).stdout)
        assert both[name] == pytest.approx(alone["loss"], rel=1e-3)


def test_eval_split_chooses_the_rows_of_each_command(cli, checkpoint, tmp_path):
    (both := tmp_path / "both.json").write_text(json.dumps({"train": SUMS[:2], "test": SUMS[2:3]}))
    held_out = ("--model", checkpoint, "--eval-split", "test")
    for command in [("preview", both, "--json"), ("generate", "--prompts", both, *SHORT)]:
        (line,) = cli(*command, *held_out).stdout.splitlines()
        assert SUMS[2]["question"] in line
    (train := tmp_path / "train.json").write_text(json.dumps({"train": SUMS[:2]}))
    evaluate = ("evaluate", "--model", checkpoint, "--data", train, "--json")
    assert "give --eval-split train" in cli(*evaluate).stderr
    assert json.loads(cli(*evaluate, "--eval-split", "train").stdout)["rows"] == 2
    assert "together" in cli(*evaluate, "--eval-split", "train", "--eval-fraction", 0.5).stderr
