"""The real hub client against a mock transport: no request leaves the process."""

import hashlib
import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http

from lorapass.errors import ModelError
from lorapass.pretrained import open_pretrained
from tests.pretrained.checkpoints import opened, save
from tests.support.llama_cpp import tiny_gguf_model, write_gguf
from tests.support.mock_hub import httpx, serving
from tests.support.models import tiny_model

NAME = "someone/tiny"


class Hub:
    def __init__(self, folder):
        self.folder, self.commit = folder, "a" * 40
        self.requests, self.downloaded, self.is_down = [], [], False

    def answer(self, request):
        self.requests.append(request.url.path)
        if self.is_down:
            raise httpx.ConnectError("no route")
        name, _, rest = request.url.path[1:].partition("/resolve/")
        if name != NAME:
            code = "GatedRepo" if name == "someone/gated" else "RepoNotFound"
            return httpx.Response(401, headers={"X-Error-Code": code})
        path, headers = self.folder / rest.partition("/")[2], {"X-Repo-Commit": self.commit}
        if not path.exists():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET":
            self.downloaded.append(path.name)
        content = path.read_bytes()
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        return httpx.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    with serving(hub.answer, tmp_path, monkeypatch):
        yield hub


def test_fetches_one_gguf_file_and_nothing_beside_it(hub):
    (hub.folder / "small").mkdir(parents=True)
    for name in ("other.gguf", "small/model.gguf"):
        write_gguf(hub.folder / name, tiny_gguf_model("llama", num_hidden_layers=1))
    pretrained = open_pretrained(f"{NAME}/small/model.gguf")
    again = open_pretrained(pretrained.repository.pinned_name)
    assert again.weights(again.skeleton()).names and again.tokenizer().chat_template
    assert hub.downloaded == ["model.gguf"] and again.repository.revision == hub.commit
    with pytest.raises(ModelError, match=r"has no none\.gguf"):
        open_pretrained(f"{NAME}/none.gguf")
    with pytest.raises(ModelError, match=rf"{NAME}/FILE\.gguf"):
        open_pretrained(NAME)


def test_fetches_only_what_is_asked_for(hub, capsys):
    model = tiny_model("llama")
    save(model, hub.folder, sharded=True)
    shards = {path.name for path in hub.folder.glob("*.safetensors")}
    index = hub.folder / "model.safetensors.index.json"
    file_of = json.loads(index.read_text())["weight_map"] | {"vision.weight": "unused.safetensors"}
    index.write_text(json.dumps({"weight_map": file_of}))
    for unused in ("unused.safetensors", "pytorch_model.bin"):
        (hub.folder / unused).write_text("unused")

    pretrained = open_pretrained(NAME)
    assert hub.downloaded == ["config.json"]
    skeleton = pretrained.skeleton()
    assert hub.downloaded == ["config.json", "generation_config.json"]
    weights = pretrained.weights(skeleton)
    assert set(hub.downloaded[2:]) == {index.name, *shards}
    assert all(hub.commit in path for path in hub.requests if "safetensors" in path)
    assert all(torch.equal(weights.read(name), each) for name, each in model.named_parameters())
    assert skeleton.name_or_path == NAME
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("offline", [False, True], ids=["network down", "offline mode"])
def test_a_cached_model_needs_no_hub(hub, monkeypatch, offline):
    save(tiny_model("llama"), hub.folder, sharded=True)
    (hub.folder / "generation_config.json").unlink()
    names = opened(NAME)[1].names
    hub.is_down, hub.requests = True, []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    assert opened(NAME)[1].names == names
    assert len(hub.requests) == (0 if offline else 1)
    assert open_pretrained(NAME).has_weights()


def test_refuses_pickles_without_downloading_them(hub):
    tiny_model("llama").config.save_pretrained(hub.folder)
    (hub.folder / "pytorch_model.bin").write_text("unused")
    with pytest.raises(ModelError, match="only pickled weights"):
        opened(NAME)
    assert hub.downloaded == ["config.json"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("someone/absent", "is not on the hub"), ("someone/gated", "is gated"), (NAME, "no config")],
)
def test_says_why_the_hub_gives_no_model(hub, name, message):
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        open_pretrained(name)


def test_a_dead_network_is_named(hub, monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between the client's tries
    tiny_model("llama").config.save_pretrained(hub.folder)
    cached, hub.is_down = open_pretrained(NAME), True
    for use in (cached.has_weights, lambda: open_pretrained("someone/other")):
        with pytest.raises(ModelError, match="no route"):
            use()


def test_names_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        open_pretrained(NAME)


@pytest.mark.parametrize(
    "path", ["./absent", "../absent", "/absent", "~/absent", "a/b/c", "absent/", Path("a/b")]
)
def test_a_local_path_is_never_asked_of_the_hub(hub, path):
    with pytest.raises(ModelError, match="does not exist"):
        open_pretrained(path)
    assert hub.requests == []
