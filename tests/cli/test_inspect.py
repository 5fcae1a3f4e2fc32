import json
import math

import pytest
import transformers

import lorapass
from tests.cli.test_refusals import assert_refused
from tests.support.checkpoints import write_rows


@pytest.fixture(scope="module")
def report(checkpoint):
    return lorapass.inspect(str(checkpoint))


def test_each_view_of_the_graph(cli, checkpoint, report, monkeypatch, tmp_path):
    monkeypatch.setitem(vars(lorapass), "inspect", lambda *args, **kwargs: report)
    views = {
        "--diff": report.graph_diff(),
        "--diff fuse-loss": report.graph_diff("fuse-loss"),
        "--graph fuse-loss --diff": report.graph_diff("fuse-loss"),
        "--graph trace": f"== after trace ==\n{report.graphs['trace']}",
        "--dot": report.to_dot(),
        "--dot trace --unfolded": report.to_dot("trace", fold=False),
    }
    for flags, text in views.items():
        assert cli("inspect", checkpoint, *flags.split()).stdout == f"{text}\n"
    result = cli("inspect", checkpoint, "--json", "--html", tmp_path / "page.html")
    assert json.loads(result.stdout) == report.to_dict()
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == report.to_html()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--html absent/page.html", "there is no folder absent"),
        ("--html .", "is a directory"),
        ("--html=", "--html"),
        ("--json --dot", "--json and --dot cannot be used together"),
        ("--prompt-column q", "need --data"),
        ("--data absent.csv", "absent.csv"),
        ("--unfolded", "needs --dot"),
        ("--diff fuse-los", "Did you mean 'fuse-loss'"),
        ("--dot cut-stages", "there is no pass 'cut-stages'"),
        ("--gpu h100 --graph share-rows", "./absent"),  # A GPU's pass is known.
    ],
)
def test_refusals_come_before_the_model_is_opened(cli, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert_refused(cli("inspect", "./absent", *flags.split()), cause)


@pytest.mark.slow
def test_an_epoch_is_estimated_on_the_rows_as_training_reads_them(cli, checkpoint, tmp_path):
    rows = [{"q": "What is it?", "a": "It is Paris." * count} for count in (1, 1, 2, 3, 150)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    columns = ("--prompt-column", "q", "--completion-column", "a")
    shown = cli("preview", file, "--model", checkpoint, "--json", *columns).stdout.splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    lengths = [len(tokenizer(json.loads(line)["text"]).input_ids) for line in shown]
    flags = ("--data", file, "--batch-size", 2, "--max-length", 100, "--json", *columns)
    found = json.loads(cli("inspect", checkpoint, *flags).stdout)
    lengths = sorted(min(length, 100) for length in lengths)
    assert found["batch_shape"] == [2, math.ceil(sum(lengths[-2:]) / 2)]
    assert found["epoch_rows"] == 5
    tokens = found["epoch_seconds"] * found["tokens_per_s"]
    assert tokens == pytest.approx(3 * 2 * round(sum(lengths) / 5))
