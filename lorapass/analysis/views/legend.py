"""The colours of a graph, which DOT and the page share."""

from typing import NamedTuple

from lorapass.analysis.views.dataflow import COLLECTIVE, LOCAL, TOKENS, WHOLE
from lorapass.runtime.core.sharding import COLUMN, ROW


class Key(NamedTuple):
    """One entry of the legend."""

    label: str
    colour: str


SHARDS = {
    WHOLE: Key("whole on each rank", "#8a94a6"),
    COLUMN: Key("column-parallel", "#2f6fed"),
    LOCAL: Key("features split", "#14a8b8"),
    ROW: Key("row-parallel", "#e8820c"),
    TOKENS: Key("tokens split", "#3fa34d"),
    COLLECTIVE: Key("collective", "#d63a78"),
}
# Stages take them in turn.
STAGES = ("#7c5cdb", "#d9a404", "#1b9e8f", "#e0604c", "#4a90d9", "#a5682a", "#c85bc0", "#7d9a1e")
