"""`--revision`, with the real hub client on a mock transport: no request leaves the process."""

import hashlib
import json
import re

import huggingface_hub
import pytest
import torch
import transformers

import lorapass
from lorapass.errors import ModelError
from tests.cli.runs import curve_of
from tests.cli.test_refusals import assert_refused
from tests.support.checkpoints import CHAT_TEMPLATE, save_checkpoint, tiny_tokenizer
from tests.support.mock_hub import httpx, serving

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Hub:
    """One model with two commits, which differ in config, tokenizer and weights."""

    def __init__(self, folder):
        self.folder, self.refs = folder, {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
        save_checkpoint(folder / OLD, num_hidden_layers=1)
        other = tiny_tokenizer("New. " + CHAT_TEMPLATE)
        save_checkpoint(folder / NEW, tokenizer=other, num_hidden_layers=2)

    def answer(self, request):
        asked = rf"(?:/api/models)?/{NAME}(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
        kind, revision, file = re.fullmatch(asked, request.url.path).groups()
        if (commit := self.refs.get(revision or "main")) is None:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        path, headers = self.folder / commit / (file or ""), {"X-Repo-Commit": commit}
        if not path.exists():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            headers["ETag"] = hashlib.sha256(path.read_bytes()).hexdigest()
            return httpx.Response(200, headers=headers, content=path.read_bytes())
        files = [{"type": "file", "path": p.name, "size": 1, "oid": ""} for p in path.iterdir()]
        return httpx.Response(200, json=files if kind == "tree" else {"id": NAME, "sha": commit})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    with serving(hub.answer, tmp_path, monkeypatch):
        yield hub


def output(cli, *words):
    result = cli(*words)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def base_of(adapter):
    config = json.loads((adapter / "adapter_config.json").read_text())
    return config["base_model_name_or_path"], config["revision"]


def test_an_adapter_records_the_commit_that_was_loaded(hub, cli, rows, tmp_path):
    preview = ("preview", rows, "--model", NAME, "--rows", 1)
    assert "New." in output(cli, *preview)
    assert "New." not in output(cli, *preview, "--revision", "v1")
    model = lorapass.load(NAME, revision="v1")
    lorapass.save_adapter(model, "adapter")
    assert base_of(tmp_path / "adapter") == (NAME, OLD)
    hub.refs["v1"] = NEW
    for named in ((), ("--model", NAME)):
        out = tmp_path / f"merged{len(named)}"
        output(cli, "merge", "--adapter", "adapter", "--out", out, *named)
        merged, old = map(
            transformers.AutoModelForCausalLM.from_pretrained, (out, hub.folder / OLD)
        )
        torch.testing.assert_close(merged.state_dict(), old.state_dict())
        assert "New." not in (out / "chat_template.jinja").read_text()
    output(cli, "merge", "--adapter", "adapter", "--out", "local", "--model", hub.folder / OLD)
    on_main = cli("merge", "--adapter", "adapter", "--out", "other", "--revision", "main")
    assert on_main.exit_code == 2


@pytest.mark.slow
def test_a_run_stays_on_its_commit_when_the_branch_moves(hub, cli, rows, tmp_path, monkeypatch):
    train = ("train", "--data", rows, "--save-every", 1, "--lr-schedule", "constant", "--warmup", 0)
    output(cli, *train, "--model", hub.folder / OLD, "--out", "wanted", "--steps", 3)
    train += ("--model", NAME)
    output(cli, *train, "--revision", "v1", "--out", "run", "--steps", 1)
    hub.refs["v1"] = NEW
    output(cli, *train, "--revision", "v1", "--out", "run", "--steps", 2, "--resume")
    output(cli, *train, "--out", "run", "--steps", 3, "--resume")
    assert curve_of(tmp_path / "run") == curve_of(tmp_path / "wanted")
    output(cli, *train, "--adapter", "run", "--out", "second", "--steps", 1)
    assert base_of(tmp_path / "run") == base_of(tmp_path / "second") == (NAME, OLD)
    card = (tmp_path / "run" / "README.md").read_text()
    assert huggingface_hub.ModelCard(card).data.base_model == NAME
    names = {}
    exec(
        re.search("```python\n(.*?)```", card, re.S)[1].replace("path/to/this/folder", "run"), names
    )
    assert names["model"].config.num_hidden_layers == 1
    assert names["tokenizer"].chat_template == CHAT_TEMPLATE

    assert len(lorapass.inspect(NAME, revision=OLD).decisions.sites) == 8
    assert len(json.loads(output(cli, "inspect", NAME, "--revision", OLD, "--json"))["sites"]) == 8
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for command in (("evaluate", "--data", rows), ("generate", "Hello", "--max-new-tokens", 3)):
        found, wanted = (output(cli, *command, "--adapter", run) for run in ("run", "wanted"))
        assert found == wanted


@pytest.mark.parametrize("command", ["inspect", "plan", "verify", "generate Hello --model"])
def test_an_unknown_revision_is_named(hub, cli, command):
    assert_refused(cli(*command.split(), NAME, "--revision", "v2"), "has no revision 'v2'")


def test_refusals(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for model, revision, cause in (
        (NAME, "v1", "'v1' .* is not cached"),
        (NAME, "", "is invalid"),
        (NAME, "a/../b", "is invalid"),
        (f"{NAME}@main", "v1", "names another revision"),
        (f"hub/{OLD}", "v1", "is local"),
        (torch.nn.Linear(2, 2), "v1", "is local"),
    ):
        with pytest.raises(ModelError, match=cause):
            lorapass.inspect(model, revision=revision)


def test_a_folder_may_have_an_at_sign(hub, tmp_path):
    (hub.folder / OLD).rename(tmp_path / "tiny@v1")
    lorapass.save_adapter(lorapass.load("tiny@v1"), "adapter")
    assert base_of(tmp_path / "adapter") == ("tiny@v1", None)
