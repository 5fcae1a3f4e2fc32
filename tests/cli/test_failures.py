"""Failures that begin outside lorapass still end in a message that is safe to show."""

import errno
import json
import logging
import shutil
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorapass

TITLE = "\x1b]0;TITLE\x07"


def edited(checkpoint, folder, **settings):
    config = shutil.copytree(checkpoint, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**58),
        lambda: bytes(2**60),
        raising(OSError(errno.ENOMEM, "no room")),
        raising(ValueError("while tracing"), MemoryError()),
    ],
)
def test_running_out_of_memory_is_no_fault(cli, monkeypatch, allocate):
    monkeypatch.setitem(vars(lorapass), "inspect", lambda *_, **__: allocate())
    result = cli("inspect", "model")
    assert (result.exit_code, result.stderr.startswith("Error: out of memory")) == (2, True)


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn"])
def test_a_dtype_that_cannot_run_is_named(cli, checkpoint, rows, tmp_path, dtype):
    model = edited(checkpoint, tmp_path / "model", dtype=dtype)
    weights = load_file(checkpoint / "model.safetensors")
    converted = {key: value.to(getattr(torch, dtype)) for key, value in weights.items()}
    save_file(converted, model / "model.safetensors")
    for command in (("train", "--data", rows, "--out", tmp_path / "run"), ("generate", "hi")):
        result = cli(*command, "--model", model)
        assert (result.exit_code, dtype in result.stderr.lower()) == (2, True), result.stderr


def test_what_libraries_say_is_spelled_out(cli, monkeypatch, capsys):
    def inspect(*_, **__):
        logger = logging.Logger("library")
        logger.addHandler(logging.StreamHandler())
        logger.warning("unknown type %s", TITLE)
        said.append(sys.stderr.buffer.getvalue().decode())
        said.append(warnings.formatwarning(TITLE, UserWarning, "library.py", 1))
        raise KeyError(TITLE) from ValueError(TITLE)

    said = []
    monkeypatch.setitem(vars(lorapass), "inspect", inspect)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(KeyError) as fault:
        cli("inspect", "model")
    sys.excepthook(fault.type, fault.value, fault.tb)
    for text in (*said, capsys.readouterr().err):
        assert (r"\x1b]0;TITLE\x07" in text, "\x1b" in text) == (True, False)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("flags", "settings", "cause"),
    [
        ("--pp 64", {}, "pp=64 is more stages"),
        ("--dp 2 --targets q_prj", {}, "Did you mean 'q_proj'"),
        ("--tp 2", {"dtype": "float64"}, "float64"),
        pytest.param("--pp 2 --cuts nowhere", {}, "cut 'nowhere'", marks=pytest.mark.slow),
        pytest.param("--pp 2", DYNAMIC_ROPE, "as one graph", marks=pytest.mark.slow),
    ],
)
def test_a_plan_that_the_model_cannot_take_starts_no_rank(
    cli, checkpoint, rows, tmp_path, monkeypatch, flags, settings, cause
):
    monkeypatch.setattr("lorapass.cli.launcher.launch", lambda *_: pytest.fail("ranks started"))
    model = edited(checkpoint, tmp_path / "model", **settings)
    for command in (("train", "--data", rows, "--out", tmp_path / "run", "--model"), ("verify",)):
        result = cli(*command, model, *flags.split())
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "run").exists()
