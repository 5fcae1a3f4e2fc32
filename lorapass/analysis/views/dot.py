"""The graph after one pass, for Graphviz."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lorapass.analysis.views.drawing import LAYERS, PORT, Box, Drawings, model_boxes
from lorapass.analysis.views.layers import typical
from lorapass.analysis.views.legend import SHARDS, STAGES
from lorapass.analysis.views.text import NO_GRAPH, pass_before
from lorapass.passes.analysis.snapshots import Graphs
from lorapass.utils.text import printable_line

_LONGEST_LINE = 200  # Graphviz refuses very long strings.
_TINT = "38"  # The opacity of a fill.


def dot_text(report: Mapping[str, Any], graphs: Graphs, name: str | None, fold: bool) -> str:
    """The DOT source of the graph after the pass `name`, or else after the last.

    With `fold`, one layer of each family stands for the rest.
    """
    boxes, caption = [], NO_GRAPH
    if graphs:
        name = list(graphs)[-1] if name is None else name
        pass_before(graphs, name)
        drawings = Drawings(report, graphs)
        folded = set(drawings.layers() if fold else ()) - set(map(typical, drawings.families))
        boxes, caption = model_boxes(drawings.operations(name), folded), f"after {name}"
    lines = [
        f'graph [label={_quoted(report["model"], caption)}, labelloc=t, fontname="Helvetica"];',
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];',
        'edge [color="#8a94a6", arrowsize=0.7];',
        *_statements(boxes),
    ]
    return "\n".join(["digraph lorapass {", *(f"  {line}" for line in lines), "}"])


def _statements(boxes: Sequence[Box]) -> Iterator[str]:
    # No name from a model is ever an identifier.
    ids = {box.id: f"n{number}" for number, box in enumerate(boxes)}
    for stage in dict.fromkeys(box.stage for box in boxes):
        nodes = [f"{ids[box.id]} [{_attributes(box)}];" for box in boxes if box.stage == stage]
        if stage is None:
            yield from nodes
            continue
        yield f"subgraph cluster_stage_{stage} {{"
        yield f'  label="stage {stage}"; color="{STAGES[stage % len(STAGES)]}"; penwidth=2;'
        yield from (f"  {node}" for node in nodes)
        yield "}"
    yield from (f"{ids[source]} -> {ids[box.id]};" for box in boxes for source in box.sources)
    if len(shards := dict.fromkeys(box.shard for box in boxes)) > 1:
        yield 'subgraph cluster_legend { label="shards"; color="#8a94a6";'
        for shard in shards:
            yield f"  legend_{shard} [label={_quoted(SHARDS[shard].label)}, {_colours(shard)}];"
        yield f"  {' -> '.join(f'legend_{shard}' for shard in shards)} [style=invis];"
        yield "}"


def _attributes(box: Box) -> str:
    label = _quoted(box.title, *(box.sites or [box.note]), box.constants, box.type)
    shape = {PORT: ", shape=ellipse", LAYERS: ", shape=box3d, style=filled"}.get(box.style, "")
    border = ", peripheries=2" if box.recomputed else ""
    return f"label={label}, {_colours(box.shard)}{shape}{border}"


def _colours(shard: str) -> str:
    colour = SHARDS[shard].colour
    return f'color="{colour}", fillcolor="{colour}{_TINT}"'


def _quoted(*lines: str) -> str:
    r"""A label. In one, Graphviz expands escapes such as `\N` and entities such as `&lt;`."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = (printable_line(line)[:_LONGEST_LINE].translate(escapes) for line in lines if line)
    return '"' + "\\n".join(shown) + '"'
