"""The graph as text, as a diff and as DOT."""

import pickle
import re
import shutil
import subprocess
from xml.etree import ElementTree

import networkx
import pytest

import lorapass
from lorapass.passes.analysis.snapshots import Graphs
from lorapass.passes.ir.printer import format_program
from tests.analysis.views.hostile import HOSTILE, Block, Tower


def patched(lines, diff):
    result, position = [], 0
    for line in diff.splitlines()[2:]:
        if hunk := re.match(r"@@ -(\d+)", line):
            start = max(int(hunk[1]) - 1, 0)
            result, position = result + lines[position:start], start
            continue
        if line[0] in " -":
            assert lines[position] == line[1:]
            position += 1
        if line[0] in " +":
            result.append(line[1:])
    return result + lines[position:]


def test_the_diffs_rebuild_each_graph(report):
    lines = []
    for name, text in report.graphs.items():
        lines = patched(lines, report.graph_diff(name))
        assert lines == text.splitlines()
    assert report.graph_diff("inline-checkpoints") == "inline-checkpoints changed nothing."
    assert report.graph_diff("fuse-loss") in report.graph_diff()


def test_a_snapshot_read_late_shows_the_graph_of_its_time(monkeypatch):
    record, texts = Graphs.record, {}

    def record_and_print(graphs, name, program):
        record(graphs, name, program)
        texts[name] = format_program(program)

    monkeypatch.setattr(Graphs, "record", record_and_print)
    graphs = lorapass.inspect(Tower({"only": Block()}), lorapass.Plan(recompute="full")).graphs
    assert dict(graphs) == texts
    assert len(set(texts.values())) > 2
    assert [graphs.op_count(name) for name in graphs] == [t.count(" = ") for t in texts.values()]


def test_a_report_can_be_pickled(report):
    copy = pickle.loads(pickle.dumps(report))
    assert (copy.to_dict(), copy.to_dot()) == (report.to_dict(), report.to_dot())


def test_dot_folds_all_layers_but_one(report):
    def layers(dot):
        return set(re.findall(r"model\.layers\.(\d)\.mlp\.up_proj", dot))

    assert layers(report.to_dot()) == {"1"}
    assert layers(report.to_dot(fold=False)) == set("01234567")
    assert report.to_dot(fold=False).count("repeated layer") == len(report.repeats) > 0
    assert re.search(r"layers\.2 to \d", report.to_dot())
    assert "site_weight" in report.to_dot("trace")
    with pytest.raises(lorapass.LorapassError, match="Did you mean 'simplify'"):
        report.to_dot("simplfy")


@pytest.mark.parametrize("fold", [True, False])
def test_every_graph_leads_from_the_tokens_to_the_loss(report, fold):
    for name in report.graphs:
        dot = report.to_dot(name, fold=fold)
        graph = networkx.DiGraph(re.findall(r"(n\d+) -> (n\d+)", dot))
        labels = dict(re.findall(r'(n\d+) \[label="([^\\"]*)', dot))
        (tokens,) = [node for node, label in labels.items() if label == "input_ids"]
        reached = networkx.descendants(graph, tokens)
        assert networkx.is_directed_acyclic_graph(graph)
        assert {labels[node] for node in reached} & {"cross_entropy", "head_loss"}
        assert reached >= {node for node, label in labels.items() if "linear" in label}


def drawn_by_graphviz(dot):
    """The lines of each node's label, and those of the clusters and of the graph."""
    if shutil.which("dot") is None:
        pytest.skip("needs graphviz")
    drawn = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    assert b"Warning" not in drawn.stderr
    labels = {"node": [], "cluster": [], "graph": []}
    for group in ElementTree.fromstring(drawn.stdout).findall(".//{*}g"):
        labels.get(group.get("class"), []).append([text.text for text in group.findall("{*}text")])
    return labels


def test_graphviz_draws_stages_and_shards(report):
    labels = drawn_by_graphviz(report.to_dot())
    assert sorted(labels["cluster"]) == [["shards"], ["stage 0"], ["stage 1"]]
    assert ["tokens split"] in labels["node"]


def test_names_stay_text_in_dot(hostile_report):
    labels = drawn_by_graphviz(hostile_report.to_dot(fold=False))
    lines = {line for node in labels["node"] for line in node}
    assert {f"blocks.{a}.{b}" for a in HOSTILE[:3] for b in (HOSTILE[0], HOSTILE[2])} <= lines
    assert rf"blocks.\x1b[2J\u202e\nend.{HOSTILE[0]}" in lines
    assert len(labels["node"]) == 2 + 4 * len(HOSTILE)
    assert HOSTILE[1] in labels["graph"][0][0]
