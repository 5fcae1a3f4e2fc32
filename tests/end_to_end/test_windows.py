"""One process trains, resumes, generates and merges without POSIX: on Windows, or as if there."""

import ast
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import torch
import transformers
from click.testing import CliRunner

import lorapass
from lorapass.cli import main
from lorapass.peft_format.files import read_weights
from lorapass.runtime.kernels import operations_for
from lorapass.utils.files import replace_file
from tests.cli.runs import adapter_of, checkpoints_of, contents, forked, statuses_of
from tests.support import like_windows
from tests.support.checkpoints import SUMS, save_checkpoint

ROOT = Path(__file__).resolve().parents[2]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the rules are enforced by /proc")


def command(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def use_every_file(folder):
    model = save_checkpoint(folder / "model", num_hidden_layers=1)
    data, run = folder / "data", folder / "run"
    data.mkdir()
    rows = [json.dumps({**row, "answer": "合计 é"}, ensure_ascii=False) for row in SUMS]
    (data / "train.jsonl").write_bytes("\r\n".join(rows).encode())
    train = ("train", "--model", model, "--data", data, "--out", run, "--lr", 0.1, "--warmup", 0)
    train += ("--lr-schedule", "constant", "--save-every", 1, "--keep-checkpoints", 1)

    refusal = command(*train, "--dp", 2, status=2)
    assert "cannot start 2 ranks" in refusal.stderr and not run.exists(), refusal.stderr
    command(*train, "--steps", 2)
    command(*train, "--steps", 4, "--resume")
    resumed = adapter_of(run)
    command(*train, "--steps", 4, "--overwrite")
    assert adapter_of(run) == resumed and checkpoints_of(run) == ["step-00000004"]
    assert not any(b"\r\n" in text for name, text in contents(run).items() if "json" in name)
    assert not list(run.glob(".*lock*")) and operations_for(torch.device("cpu"))

    tensors, _ = read_weights(run)
    replace_file(run / "adapter_model.safetensors", resumed)  # although `tensors` lives on
    assert any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)

    assert command("generate", "--adapter", run, "--max-new-tokens", 4, "合计?").stdout.strip()
    (merged := folder / "merged").mkdir()
    command("merge", "--adapter", run, "--out", merged, "--no-original")
    adapted, ids = lorapass.load(model, lorapass.Plan(precision="fp32")), torch.tensor([[5, 9, 7]])
    lorapass.load_adapter(adapted, run)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(merged)(ids).logits
        torch.testing.assert_close(logits, adapted.eval()(ids).logits + 0, rtol=1e-3, atol=1e-3)


def use_every_file_like_windows(folder):
    # On Linux these need termios and SIGKILL.
    importlib.import_module("datasets.data_files")
    importlib.import_module("torch.distributed.elastic.timer")
    like_windows.hide_posix()
    like_windows.enforce_file_rules()
    with (folder / "open").open("wb"), pytest.raises(PermissionError):
        (folder / "open").unlink()
    use_every_file(folder)


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_on_windows(tmp_path):
    use_every_file(tmp_path)


@pytest.mark.slow
@on_linux
def test_under_the_rules_of_windows(tmp_path):
    with forked(use_every_file_like_windows, tmp_path, log=tmp_path / "log") as process:
        assert statuses_of([process]) == [0], (tmp_path / "log").read_text()


WITHOUT_TORCH = """
import pathlib, sys, filelock
from tests.support import like_windows

like_windows.hide_posix()
like_windows.enforce_file_rules()
from lorapass.cli import main
from lorapass.training import folder_lock, interruption
from lorapass.utils.files import draft_folder, replace_file

assert [each.name for each in interruption.heeded_signals()] == ["SIGINT", "SIGTERM"]
folder = pathlib.Path(sys.argv[1])
(folder / "empty").mkdir()
with folder_lock.locked(folder), draft_folder(folder / "empty") as draft:
    for content in (b"old", b"new"):
        replace_file(draft / "file", content)
main(["train", "--help"])
"""


@on_linux
def test_a_folder_is_locked_and_written_and_the_command_starts_without_posix(tmp_path):
    script = [sys.executable, "-c", WITHOUT_TORCH, tmp_path]
    result = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert "--resume" in result.stdout, result.stderr
    assert contents(tmp_path) == {"empty/file": b"new"}


def test_an_argument_stays_as_it_was_typed(monkeypatch):
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["lorapass", "$PATH"])
    with pytest.raises(click.UsageError, match=r"No such command '\$PATH'"):
        main(standalone_mode=False)


def test_no_module_needs_posix_to_be_imported():
    found = []
    for top in ("lorapass", "passes", "runtime"):
        for path in (ROOT / top).rglob("*.py"):
            text = path.read_text("utf-8")
            if any(word in text for word in ("os.", "signal", "mmap", *like_windows.POSIX_MODULES)):
                names = names_used_at_import(ast.parse(text))
                found += [(path.name, name) for name in names if like_windows.is_hidden(name)]
    assert not found


def names_used_at_import(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)
    elif isinstance(node, ast.Attribute):
        yield ast.unparse(node)
    elif not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from names_used_at_import(child)
