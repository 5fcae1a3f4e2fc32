"""`train --adapter`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lorapass
from lorapass import Plan
from lorapass.config.plan_file import read_plan
from lorapass.data.batches import training_batches
from lorapass.data.examples import load_examples
from tests.cli.runs import adapter_of, curve_of, forked_ranks, metrics_of, statuses_of
from tests.support.checkpoints import tiny_tokenizer, write_rows

SHAPE = ("--rank", 3, "--alpha", 5, "--targets", r".*\.(q|up)_proj", "--dora")


@pytest.fixture(scope="module")
def train(checkpoint, rows):
    return "train", "--model", checkpoint, "--data", rows, "--precision", "fp32"


@pytest.fixture(scope="module")
def first(cli, train, tmp_path_factory):
    run = tmp_path_factory.mktemp("first")
    assert cli(*train, *SHAPE, "--quant", "int8", "--lr", 0.05, "--out", run).exit_code == 0
    return run


def test_it_starts_where_peft_left_off(cli, train, checkpoint, rows, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    options = {"init_lora_weights": False, "modules_to_save": ["lm_head"], "use_rslora": True}
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["v_proj"], **options))
    model.save_pretrained(tmp_path / "theirs")
    result = cli(*train, "--adapter", tmp_path / "theirs", "--out", tmp_path / "run")
    assert result.exit_code == 0, result.stderr
    batch = next(training_batches(load_examples(rows, tiny_tokenizer(), base.config), 4, seed=0))
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(model(**batch).loss.item())


@pytest.mark.slow
def test_added_tokens_carry_over(cli, checkpoint, tmp_path):
    tokenizer, start, run = tiny_tokenizer(), tmp_path / "start", tmp_path / "run"
    tokenizer.add_tokens(["ahoy"])
    plan = Plan(train_modules=["embed_tokens", "lm_head"])
    lorapass.save_adapter(lorapass.load(checkpoint, plan, vocab_size=len(tokenizer)), start)
    tokenizer.save_pretrained(start)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "ahoy there"}])
    result = cli("train", "--data", rows, "--adapter", start, "--out", run, "--save-every", 1)
    assert result.exit_code == 0, result.stderr
    for folder in (run, run / "checkpoints" / "step-00000001"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved.get_vocab() == tokenizer.get_vocab()
    key = "base_model.model.model.embed_tokens.weight"
    before, after = (load_file(each / "adapter_model.safetensors")[key] for each in (start, run))
    assert (before != after).any(1)[-1]
    assert f"vocab_size={len(tokenizer)}" in (run / "README.md").read_text()


def test_it_takes_the_values_and_the_settings(cli, train, first, tmp_path):
    (tmp_path / "plan.toml").write_text('rank = 16\nquant = "nf4"\nseed = 4')
    flags = ("--adapter", first, "--plan", tmp_path / "plan.toml", *SHAPE[4:], "--lr", 1e-9)
    assert cli(*train, *flags, "--out", tmp_path / "run").exit_code == 0
    before, after = (load_file(r / "adapter_model.safetensors") for r in (first, tmp_path / "run"))
    torch.testing.assert_close(after, before)
    settings = {"rank": 3, "alpha": 5, "targets": ["q_proj", "up_proj"], "dora": True}
    expected = Plan(**settings, quant="int8", seed=4, precision="fp32")
    assert read_plan(tmp_path / "run" / "plan.toml") == expected
    assert json.loads((tmp_path / "run" / "training.json").read_text())["adapter"] == first.name


@pytest.mark.slow
def test_it_resumes_and_runs_on_several_ranks(cli, train, first, tmp_path):
    train += ("--adapter", first, "--lr", 0.01, "--lr-schedule", "constant", "--resume")
    whole, resumed, ranks = (tmp_path / name for name in ("whole", "resumed", "ranks"))
    for out, steps in ((whole, 4), (resumed, 2), (resumed, 4)):
        assert cli(*train, "--out", out, "--steps", steps).exit_code == 0
    assert adapter_of(resumed) == adapter_of(whole)
    with forked_ranks(*train, "--out", ranks, "--steps", 4, "--tp", 2, ranks=2, logs=tmp_path) as p:
        assert statuses_of(p) == [0, 0]
    for line, expected in zip(curve_of(ranks), curve_of(whole), strict=True):
        assert line == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rank 4", "--rank is 4, but 3 in --adapter"),
        ("--targets all-linear", "leave --targets out"),
        ("--adapter absent", "--adapter absent is not a folder"),
        ("--adapter=", "is empty"),
    ],
)
def test_what_does_not_fit_it_is_refused(cli, train, first, tmp_path, flags, cause):
    result = cli(*train, "--adapter", first, "--out", tmp_path / "run", *flags.split())
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_another_base_of_the_same_shape_takes_insisting(cli, train, checkpoint, first, tmp_path):
    weights = {
        key: 1.1 * value for key, value in load_file(checkpoint / "model.safetensors").items()
    }
    save_file(weights, shutil.copytree(checkpoint, tmp_path / "other") / "model.safetensors")
    train += ("--adapter", first, "--out", tmp_path / "run", "--model", tmp_path / "other")
    result = cli(*train)
    assert (result.exit_code, "--allow-other-base" in result.stderr) == (2, True)
    assert cli(*train, "--allow-other-base").exit_code == 0


@pytest.mark.parametrize(
    ("name", "points"), [("", True), ("adapter_config.json", True), ("plan.toml", False)]
)
def test_an_adapter_as_a_plan_points_to_it(cli, train, first, tmp_path, name, points):
    result = cli(*train, "--plan", first / name, "--out", tmp_path, "--model", "./absent")
    assert (f"pass --adapter {first}\n" in result.stderr) == points
