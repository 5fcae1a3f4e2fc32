import json

import pytest

import lorapass
from tests.cli.test_refusals import assert_refused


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
        ("--unfolded", "needs --dot"),
        ("--diff fuse-los", "Did you mean 'fuse-loss'"),
        ("--dot cut-stages", "there is no pass 'cut-stages'"),
    ],
)
def test_refusals_come_before_the_model_is_opened(cli, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert_refused(cli("inspect", "./absent", *flags.split()), cause)
