"""Loss scaling, and the flag `--device`."""

import math

import pytest
import torch

import lorapass
from lorapass.execution import loss_scale
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.loss_scale import LossScale
from tests.cli.runs import adapter_of, curve_of
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import assert_same_grads, transformed_pair


def test_the_scale_falls_on_overflow_and_grows_in_calm(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_GROWTH", 2)
    scale, seen = LossScale(8), []
    for loss, norm in [(1, 1), (1, math.inf), (1, math.nan), (1, 1), (1, 1), (math.nan, math.nan)]:
        seen.append((scale.accepts(loss, norm), scale.value))
    assert seen == [(True, 8), (False, 4), (False, 2), (True, 2), (True, 4), (True, 4)]
    assert sum(not scale.accepts(1, math.inf) for _ in range(100)) == 10


def test_gradients_come_unscaled_and_whole_after_an_overflow():
    model, reference = transformed_pair(tiny_model("llama", num_hidden_layers=1), precision="fp16")
    scale = compiled_of(model).loss_scale
    for seed, value in enumerate((2.0**10, 2.0**24)):
        scale.value, batch = value, ragged_batch(seed=seed)
        assert abs(lorapass.step(model, batch) - reference.step(batch)) < 1e-2
        assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 1e-2)
    assert 2**10 < scale.value < 2**24


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_scale(cli, checkpoint, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_GROWTH", 3)
    train = ("train", "--model", checkpoint, "--data", rows, "--precision", "fp16", "--resume")
    train += ("--device", "cpu", "--lr-schedule", "constant", "--warmup", 0)
    for name, steps in (("whole", 5), ("parts", 2), ("parts", 5)):
        result = cli(*train, "--out", tmp_path / name, "--steps", steps)
        assert result.exit_code == 0, result.stderr
    curve = curve_of(tmp_path / "whole")
    assert len({line["loss_scale"] for line in curve}) > 1
    assert curve_of(tmp_path / "parts") == curve
    assert adapter_of(tmp_path / "parts") == adapter_of(tmp_path / "whole")


@pytest.mark.parametrize("command", ["train", "train --dp 2", "generate", "merge", "verify"])
def test_cuda_without_a_gpu_is_refused(cli, checkpoint, rows, tmp_path, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    out = ("--out", tmp_path / "out")
    others = {
        "train": ("--model", checkpoint, "--data", rows, *out),
        "generate": ("--model", checkpoint, "Hello"),
        "merge": ("--model", checkpoint, "--adapter", tmp_path, "--original", *out),
        "verify": (checkpoint,),
    }
    (tmp_path / "adapter_config.json").write_text(
        '{"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}'
    )
    result = cli(*command.split(), *others[command.split()[0]], "--device", "cuda")
    assert result.exit_code == 2 and "--device cuda needs a GPU" in result.stderr
    assert not (tmp_path / "out").exists()
