"""What people upload: a run's folder, whose card must load the model that was trained."""

import json
import re

import pytest
import torch
import transformers
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

import lorapass
from lorapass.training.reporting.local_paths import without_local_paths
from lorapass.training.saved_tokenizer import save_tokenizer
from tests.cli.runs import contents
from tests.release.write_files import vision_model
from tests.support.checkpoints import SUMS, save_checkpoint, tiny_tokenizer, write_rows
from tests.support.models import quick_and_slow, ragged_batch

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
# The family, its sizes, the flags, and what the card's code then uses.
CASES = {
    "default": ("qwen2", WIDE, "", "BitsAndBytesConfig"),
    "fp4": ("qwen2", WIDE, "--quant fp4 --no-double-quant", "BitsAndBytesConfig"),
    "trained": ("qwen2", WIDE, "--train-modules o_proj", "llm_int8_skip_modules"),
    "conv1d": ("gpt2", {"n_embd": 64, "n_head": 4}, "", "BitsAndBytesConfig"),
    "vision": (None, {}, "", "Qwen3_5ForConditionalGeneration.from_pretrained"),
    "unquantized": ("qwen2", WIDE, "--quant none", "PeftModel"),
    "int8": ("qwen2", WIDE, "--quant int8", "lorapass.load"),
    "blocks": ("qwen2", WIDE, "--block-size 128", "lorapass.load"),
    "narrow": ("qwen2", {}, "", "lorapass.load"),
    "experts": ("mixtral", WIDE, "", "lorapass.load"),
}


@pytest.mark.parametrize("case", quick_and_slow(list(CASES), ["default"]))
def test_the_card_loads_what_was_trained_and_no_file_has_a_path(cli, tmp_path, case):
    family, sizes, flags, used = CASES[case]
    home, run = tmp_path / "jane.doe", tmp_path / "run"
    base = save_checkpoint(home / "base", family or "llama", num_hidden_layers=1, **sizes)
    if family is None:
        vision_model(64).save_pretrained(base)
    train = ("train", "--model", base, "--data", write_rows(home / "rows.jsonl"), "--out", run)
    train += ("--eval-data", write_rows(home / "other.jsonl", [{"text": "Hello there"}]))
    result = cli(*train, "--steps", 2, "--lr", 0.02, "--save-every", 2, *flags.split())
    assert result.exit_code == 0, result.stderr
    sent = filter_repo_objects(files := contents(run), ignore_patterns=DEFAULT_IGNORE_PATTERNS)
    with_paths = {name for name in sent if b"jane.doe" in files[name]}
    # PEFT finds a local base by this.
    assert {name.rpartition("/")[2] for name in with_paths} == {"adapter_config.json"}

    code, names = re.search("```python\n(.*?)```", (run / "README.md").read_text(), re.S)[1], {}
    assert used in code
    exec(code.replace("path/to/this/folder", str(run)), names)
    trained = lorapass.load(base, lorapass.Plan.from_peft(run, precision="fp32"))
    lorapass.load_adapter(trained, run)
    ids = ragged_batch((9,))["input_ids"]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        found, wanted = (model.eval()(input_ids=ids).logits for model in (names["model"], trained))
    # bitsandbytes may compute in bf16. The unquantized base is 10% off.
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_our_chat_format_is_saved_until_another_run_takes_the_folder(
    cli, checkpoint, rows, tmp_path
):
    bare = tiny_tokenizer(chat_template=None, adds_bos=True)
    base = save_checkpoint(tmp_path / "jane.doe", tokenizer=bare, num_hidden_layers=1)
    run = tmp_path / "run"
    train = ("train", "--data", rows, "--out", run, "--steps", 1, "--overwrite")
    assert cli(*train, "--model", base).exit_code == 0
    saved = transformers.AutoTokenizer.from_pretrained(run)
    turns = zip(("user", "assistant"), SUMS[0].values(), strict=True)
    text = saved.apply_chat_template([{"role": r, "content": c} for r, c in turns], tokenize=False)
    assert (
        text
        == json.loads(cli("preview", rows, "--model", base, "--json", "--rows", 1).stdout)["text"]
    )
    assert b"jane.doe" not in contents(run)["tokenizer_config.json"]
    assert cli(*train, "--model", checkpoint).exit_code == 0
    assert not [name for name in contents(run) if "token" in name or "template" in name]


@pytest.mark.parametrize(
    ("edited", "edit"),
    [
        ("chat_template.jinja", lambda text: "Mine."),
        (".lorapass-tokenizer", lambda text: "Mine."),
        (".lorapass-tokenizer", lambda text: text.replace('version": 1', 'version": 2')),
    ],
)
def test_a_tokenizer_that_may_be_the_users_stays(tmp_path, notices, edited, edit):
    save_tokenizer(tmp_path, tiny_tokenizer())
    (tmp_path / edited).write_text(edit((tmp_path / edited).read_text()))
    theirs = {name: content for name, content in contents(tmp_path).items() if name[0] != "."}
    save_tokenizer(tmp_path, tiny_tokenizer(adds_bos=True))
    assert theirs.items() <= contents(tmp_path).items()
    assert "is not saved" in notices()[0]


def test_hub_names_stay_whole(tmp_path, monkeypatch):
    (tmp_path / "clients" / "rows").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    record = {"model": "org/base", "data": ["clients/rows", "org/rows", "."], "eval_data": None}
    assert without_local_paths(record) == record | {"data": ["rows", "org/rows", tmp_path.name]}
