"""A report as one HTML file. Its script draws the data, and only ever sets it as text."""

import base64
import dataclasses
import hashlib
import html
import json
import string
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from lorapass.analysis.views.drawing import Box, Drawings, layer_boxes, model_boxes
from lorapass.analysis.views.layers import typical
from lorapass.analysis.views.legend import SHARDS, STAGES
from lorapass.passes.analysis.snapshots import Graphs
from lorapass.utils.text import printable_line

MOST_BOXES = 600
_MOST_FAMILIES = 6
_SCRIPTS = ("dom.js", "layout.js", "graph.js", "charts.js", "tables.js", "page.js")
_TABLES = ("sites", "collectives", "skipped", "ranks", "timeline")


def page_html(report: Mapping[str, Any], graphs: Graphs) -> str:
    """The page of a report, which is given as its `to_dict`."""
    data = {
        **report,
        **{name: _columns(report[name]) for name in _TABLES},
        **_pictures(report, graphs),
        "shard_keys": {shard: key._asdict() for shard, key in SHARDS.items()},
        "stage_colours": STAGES,
    }
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(printable_line(report["model"])),
        policy=policy,
        style=style,
        script=script,
        # Without a "<", nothing in it can end its element.
        data=json.dumps(_as_shown(data), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _pictures(report: Mapping[str, Any], graphs: Graphs) -> dict[str, Any]:
    """The graphs to draw. A scope is one layer, or the whole model.

    Each has, for each pass, numbers of boxes: most boxes outlast many passes.
    """
    drawings = Drawings(report, graphs)
    families = sorted(drawings.families, key=len, reverse=True)[:_MOST_FAMILIES]
    labels = [f"{typical(family).name}, one of {len(family)}" for family in families]
    labels.append("whole model, layers folded" if families else "whole model")
    scopes: list[dict[str, Any]] = [{"label": label, "graphs": []} for label in labels]
    numbers: dict[Box, int] = {}
    for name in graphs:
        operations = drawings.operations(name)
        pictures = [layer_boxes(operations, typical(family)) for family in families]
        pictures.append(model_boxes(operations, drawings.layers()))
        for scope, boxes in zip(scopes, pictures, strict=True):
            shown = [numbers.setdefault(box, len(numbers)) for box in boxes[:MOST_BOXES]]
            scope["graphs"].append({"boxes": shown, "left_out": len(boxes) - len(shown)})
    return {"scopes": scopes, "boxes": _columns([dataclasses.asdict(box) for box in numbers])}


def _columns(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A table by column, which spells each key once for a large model's thousands of rows."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def _as_shown(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {printable_line(key): _as_shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_shown(item) for item in value]
    return printable_line(value) if isinstance(value, str) else value


def _asset(name: str) -> str:
    return (resources.files("lorapass.analysis.views") / "assets" / name).read_text(
        encoding="utf-8"
    )


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
