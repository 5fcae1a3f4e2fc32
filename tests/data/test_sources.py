"""Dataset folders, and the real hub client against a mock transport inside the process."""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from lorapass.data.sources import download_split
from lorapass.errors import DataError
from tests.data.samples import USER, assistant, call, rows_of
from tests.support.mock_hub import httpx, serving

CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train_sft, path: "a/sft-*"}
  - {split: test, path: [a/held.jsonl]}
- config_name: long
  default: true
  data_files: b/**/*.jsonl
---
# A card
"""
CARDED = ["README.md", "a/sft-0.jsonl", "a/sft-1.jsonl", "a/held.jsonl", "b/x.jsonl", "load.py"]
SPLIT = ["data/train-1.jsonl", "data/train-0.jsonl", "data/dev.jsonl", "test.jsonl", "LICENSE.txt"]
HANDBOOK = ["drug_testing.txt", "holidays.md", "hr/staff_training.txt", "it/dev_training.txt"]
HANDBOOK = sorted(
    [*HANDBOOK, "drug_policy.txt", "evaluation.txt", "hr/staff_evaluation.txt", "dev/setup.md"]
)
NESTED = ["en/train.jsonl", "fr/train.jsonl"]


def make_folder(folder, names):
    """Each file has one row, whose text is the file's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else json.dumps({"text": name}))
    return folder


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (SPLIT, {}, ["data/train-0.jsonl", "data/train-1.jsonl"]),
        (SPLIT, {"held_out": True, "split": "train"}, ["data/dev.jsonl"]),
        (SPLIT, {"held_out": True, "eval_split": "test"}, ["test.jsonl"]),
        (["b.json", "a.json", "test.json", ".cache/c.json"], {}, ["a.json", "b.json"]),
        (["contest.jsonl", "dataset_infos.json"], {}, ["contest.jsonl"]),
        (HANDBOOK, {}, HANDBOOK),
        (["extra.csv.json", "test/a.json", "train.json"], {}, ["extra.csv.json", "train.json"]),
        (["Test.jsonl", "notes.txt", "train/a.jsonl"], {}, ["train/a.jsonl"]),
        (["a.txt", "test.txt"], {}, ["a.txt"]),
        (["data.jsonl", "data_eval.jsonl"], {}, ["data.jsonl"]),
        (["dev/a.jsonl", "b.jsonl", "train/c.jsonl"], {"split": "train"}, ["train/c.jsonl"]),
        (["wiki.test.txt", "wiki.train.txt"], {}, ["wiki.train.txt"]),
        (["a.jsonl", "my_eval.jsonl"], {"split": "train"}, ["a.jsonl"]),
        (NESTED, {"subset": "fr"}, ["fr/train.jsonl"]),
        (CARDED, {}, ["b/x.jsonl"]),
        (CARDED, {"subset": "short", "split": "train_sft"}, ["a/sft-0.jsonl", "a/sft-1.jsonl"]),
    ],
)
def test_a_folder_gives_the_files_of_one_split(tmp_path, caplog, names, options, chosen):
    assert rows_of(make_folder(tmp_path, names), **options) == chosen
    assert chosen[0] in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_linked_folder_is_read_once(tmp_path):
    folder = make_folder(tmp_path / "set", ["own/a.jsonl"])
    elsewhere = make_folder(tmp_path / "disk", ["b.jsonl"])
    links = {"more": elsewhere, "again": elsewhere, "latest": folder / "own", "up": tmp_path}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (elsewhere / "loop").symlink_to(elsewhere)
    assert sorted(rows_of(folder)) == ["b.jsonl", "own/a.jsonl"]


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (SPLIT, {"split": "trian"}, "--split trian.*Did you mean 'train'"),
        (NESTED, {}, "'en', 'fr'.*--subset"),
        (CARDED, {"subset": "short"}, "'train_sft', 'test'.*--split"),
        (["README.md"], {}, "files of the split 'train' are missing"),
        (["train.csv", "train.jsonl"], {}, "ambiguous"),
        (["index.csv", "holidays.txt"], {}, "ambiguous"),
        (["a.jsonl", "my_eval.jsonl"], {}, "whether 'my_eval.jsonl' is held out"),
        (["load.py"], {}, "script is never run"),
        (["dataset_dict.json"], {}, "metadata cannot be read"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, options, cause):
    with pytest.raises(DataError, match=cause):
        rows_of(make_folder(tmp_path, names), **options)


def test_several_sources_are_read_in_order(tmp_path):
    make_folder(tmp_path, ["z.json", "more/a.json"])
    assert rows_of([tmp_path / "z.json", tmp_path / "more"]) == ["z.json", "more/a.json"]


def test_what_datasets_saved_is_read_without_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [call("f", {"a": 1}), call("g", {"b": "x"})]
    chats = [[USER, assistant("", tool_calls=[each])] for each in calls]
    train = datasets.Dataset.from_dict({"messages": chats})
    test = datasets.Dataset.from_dict({"text": ["held out"]})
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: row)
    assert [row.messages for row in rows_of(tmp_path)] == chats
    assert rows_of(tmp_path / "train") == rows_of(tmp_path)
    assert rows_of(tmp_path, held_out=True) == ["held out"]


@pytest.fixture
def requests(tmp_path, monkeypatch):
    folder, commit, seen = make_folder(tmp_path / "hub", CARDED), "a" * 40, []

    def answer(request):
        seen.append(request.url.path)
        if "someone/down" in request.url.path:
            raise httpx.ConnectError("no route")
        if "someone/rows" not in request.url.path:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if request.url.path.startswith("/api/"):
            files = [{"rfilename": name} for name in CARDED]
            return httpx.Response(200, json={"id": "rows", "sha": commit, "siblings": files})
        content = (folder / request.url.path.partition(f"{commit}/")[2]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)

    download_split.cache_clear()
    with serving(answer, tmp_path, monkeypatch):
        yield seen


@pytest.mark.parametrize("name", ["someone/rows", "hf://datasets/someone/rows"])
def test_a_name_fetches_only_the_card_and_its_split(requests, name):
    assert rows_of(Path(name)) == ["b/x.jsonl"]
    fetched = {path.rpartition("/")[2] for path in requests if "/resolve/" in path}
    assert fetched == {"README.md", "x.jsonl"}


@pytest.mark.parametrize(
    ("name", "cause"), [("someone/absent", "Repository Not Found"), ("someone/down", "no route")]
)
def test_a_name_that_fails_is_asked_for_once(requests, name, cause):
    with pytest.raises(DataError, match=f"no such file or folder.*{cause}"):
        rows_of(Path(name))
    assert len(requests) == 1


@pytest.mark.parametrize(
    "name", ["rows", "dta/train.jsonl", "dta/rows.jsnol", "dta/rows.gz", "hub/c", "a/b/c", "/a/b"]
)
def test_a_mistyped_path_never_reaches_the_hub(requests, name):
    with pytest.raises(DataError, match="No such file"):
        rows_of(Path(name))
    assert not requests
