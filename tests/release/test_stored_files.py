"""What release 1231028 stored still opens, and gives what the release computed.

`write_files.py` made `stored/`. Never write it anew to make a test pass.
"""

import dataclasses
import datetime
import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lorapass
from lorapass import Plan
from lorapass.config.plan_file import read_plan
from tests.cli.runs import metrics_of
from tests.release.write_files import TRAIN, TRAINER, TRAINER_PLAN, command, trainer_rows
from tests.support.models import quick_and_slow, ragged_batch

pytestmark = pytest.mark.usefixtures("stored")

BASES = {"adapter": "base", "dora-adapter": "base", "sparse-adapter": "sparse-base"}
BEGUN = datetime.datetime(2026, 12, 30, 12)  # the day of dated-run
RESUME = f"{TRAIN} --resume"


def assert_computes_as_released(model, adapter):
    with torch.no_grad():
        logits = model.eval()(input_ids=ragged_batch((6,))["input_ids"]).logits
    released = load_file(f"{adapter}/computed.safetensors")["logits"]
    torch.testing.assert_close(logits, released, atol=1e-4, rtol=1e-4)


def assert_close_adapters(found, released, tolerance):
    """By norm, as Adam magnifies the rounding of a single gradient that is near zero."""
    # The release left this part out of the keys of a model with a vision tower.
    found = {key.replace(".language_model.", "."): tensor for key, tensor in found.items()}
    # A weight on which PEFT would apply no adapter is now also stored whole.
    whole = {key.replace(".lora_A.", ".") for key in released if ".lora_A." in key}
    assert found.keys() - whole == released.keys()
    for key, tensor in released.items():
        assert (found[key] - tensor).norm() <= tolerance * tensor.norm(), key


def assert_resumes_as_released(run, flags, tolerance):
    """Each stored run has ended at step 4, and has kept only its checkpoint of step 2."""
    weights = Path(run, "adapter_model.safetensors")
    curve, adapter = metrics_of(Path(run)), load_file(weights.rename("released.safetensors"))
    card = Path(run, "README.md").read_text()
    command(f"{RESUME} --out {run} {flags}")
    resumed = metrics_of(Path(run))
    assert resumed[:2] == curve[:2]
    assert Path(run, "README.md").read_text() != card  # It is known as ours, and renewed.
    for line, released in zip(resumed[2:], curve[2:], strict=True):
        del released["tokens_per_s"]
        assert {key: line[key] for key in released} == pytest.approx(released, rel=tolerance)
    assert_close_adapters(load_file(weights), adapter, 10 * tolerance)


def assert_holds(found, released, where=""):
    """Every key is still there with its type. Values may differ, and keys may be added."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in found, f"{where}.{key}"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert isinstance(found, list), where
        if released:
            assert_holds(found[0], released[0], where)
    elif type(released) in (int, float):
        assert type(found) in (int, float), where
    else:
        assert type(found) is type(released), where


@pytest.mark.parametrize("adapter", quick_and_slow(list(BASES), ["adapter"]))
def test_an_adapter_loads_with_its_own_plan(adapter):
    model = lorapass.load(BASES[adapter], Plan.from_peft(adapter, precision="fp32"))
    lorapass.load_adapter(model, adapter)
    assert_computes_as_released(model, adapter)


@pytest.mark.parametrize("adapter", list(BASES))
def test_an_adapter_merges_into_the_base_that_it_was_trained_on(adapter):
    command(f"merge --model {BASES[adapter]} --adapter {adapter} --out merged --no-original")
    assert_computes_as_released(
        transformers.AutoModelForCausalLM.from_pretrained("merged"), adapter
    )


def test_a_state_dict_loads():
    model = lorapass.load("base", Plan(rank=2, precision="fp32"))
    model.load_state_dict(torch.load("state_dict.pt"))
    released = load_file("adapter/adapter_model.safetensors")
    torch.testing.assert_close(lorapass.adapter_state(model), released, atol=0, rtol=0)
    state = model.state_dict()
    del state["quantization_formats"]
    torch.testing.assert_close(state, torch.load("state_dict.pt"), atol=0, rtol=0)


def test_a_run_resumes():
    flags = "--model base --data rows.jsonl --eval-data rows.jsonl --dropout 0.1 --precision fp32"
    settings = json.loads(Path("run/training.json").read_text())
    assert_resumes_as_released("run", flags, 1e-4)
    assert_holds(json.loads(Path("run/training.json").read_text()), settings)


def test_a_run_with_default_settings_resumes_and_cuts_its_rows_as_before():
    flags = "--model base --data long-rows.jsonl"
    assert_resumes_as_released("cut-run", flags, 2e-2)
    assert "after step 4 of 4" in command(f"{RESUME} --out cut-run {flags}")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vision", "mamba"])
def test_a_run_resumes_although_keys_and_default_targets_have_changed(family):
    flags = f"--model {family}-base --data rows.jsonl --precision fp32"
    assert_resumes_as_released(f"{family}-run", flags, 1e-4)
    assert "after step 5 of 5" in command(f"{RESUME} --out {family}-run {flags} --steps 5")


def with_dated_base():
    shutil.copytree("base", "dated-base")
    shutil.copy("dated-template.jinja", "dated-base/chat_template.jinja")
    return "--model dated-base --data rows.jsonl --precision fp32"


@pytest.mark.parametrize("days_later", quick_and_slow([0, 9], [9]))
def test_a_run_whose_template_prints_the_date_resumes_on_any_day(days_later):
    """Its files have the date on which they were written, or the later one of a copy."""
    written = (BEGUN + datetime.timedelta(days=days_later)).timestamp()
    os.utime("dated-run/training.json", (written, written))
    assert_resumes_as_released("dated-run", with_dated_base(), 1e-4)
    recorded = json.loads(Path("dated-run/training.json").read_text())
    assert recorded["template_date"] == BEGUN.date().isoformat()


def test_a_run_whose_rows_come_out_otherwise_goes_on_with_retune():
    train = f"{RESUME} --out dated-run {with_dated_base()} --template-date 2020-01-01"
    with pytest.raises(AssertionError, match=r"gives other tokens.*pass --retune.*--template-date"):
        command(train)
    assert "after step 4 of 4" in command(f"{train} --retune")
    assert "after step 4 of 4" in command(train)


def test_a_trainer_resumes():
    model = lorapass.load("base", Plan(**TRAINER_PLAN))
    arguments = transformers.TrainingArguments("trainer", **TRAINER)
    trainer = transformers.Trainer(model, arguments, train_dataset=trainer_rows())
    trainer.train(resume_from_checkpoint="trainer/checkpoint-2")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(json.loads(Path("trainer/losses.json").read_text()), rel=1e-4)
    released = load_file("trainer/final/adapter_model.safetensors")
    assert_close_adapters(lorapass.adapter_state(model), released, 1e-3)


@pytest.mark.parametrize("path", ["plan.toml", "run/plan.toml"])
def test_a_plan_file_keeps_every_setting(path):
    released = tomllib.loads(Path(path).read_text())
    del released["format_version"]
    found = json.loads(json.dumps(dataclasses.asdict(read_plan(path))))
    assert {name: found[name] for name in released} == released


def test_a_report_keeps_its_keys_and_its_decisions():
    released = json.loads(Path("report.json").read_text())
    found = json.loads(command("inspect base --json --tp 2 --sp --rank 2"))
    assert_holds(found, released)
    assert found["format_version"] == released["format_version"]
    assert Plan(**released["plan"]) == Plan(**found["plan"])
    for site, released_site in zip(found["sites"], released["sites"], strict=True):
        assert site.items() >= released_site.items()


@pytest.mark.slow
def test_the_result_of_verify_keeps_its_keys():
    released = json.loads(Path("verify.json").read_text())
    found = json.loads(command("verify base --json --precision fp32 --rank 2"))
    assert_holds(found, released)
    assert (found["format_version"], found["matches"]) == (released["format_version"], True)
