"""The commands' estimates count a tower that the checkpoint's causal LM lacks."""

import json

import pytest

import lorapass
from lorapass.costs.free_memory import format_size

pytestmark = pytest.mark.slow


def test_inspect_and_the_check_before_a_run(
    cli, checkpoint_of, data, tmp_path, monkeypatch, notices
):
    model = checkpoint_of("qwen3_5")
    by_data, by_flag = (
        json.loads(cli("inspect", model, "--json", *flags).stdout)
        for flags in (("--data", data), ("--images",))
    )
    assert by_data["sites"] == by_flag["sites"]
    assert any(".visual." in site["name"] and site["rank"] for site in by_data["sites"])
    monkeypatch.setenv("LORAPASS_MEMORY", "1MiB")
    monkeypatch.setitem(vars(lorapass), "load", lambda *_, **__: pytest.fail("it loads"))
    with pytest.raises(pytest.fail.Exception, match="it loads"):
        cli("train", "--model", model, "--data", data, "--out", tmp_path / "run")
    told = "\n".join(notices())
    assert f"weights {format_size(by_data['ranks'][0]['weight_bytes'])}" in told
    assert "not its activations" in told


def test_the_check_before_a_launch_knows_the_tower(cli, checkpoint_of, data, tmp_path, monkeypatch):
    monkeypatch.setattr("lorapass.cli.launcher.launch", lambda *_: 0)
    train = ("train", "--model", checkpoint_of("qwen3_5"), "--data", data, "--out", tmp_path)
    result = cli(*train, "--dp", 2, "--targets", r".*visual.*\.qkv")
    assert result.exit_code == 0, result.stderr
