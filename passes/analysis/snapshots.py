"""The graph after each pass. Recording only keeps references: the rest is done when it is read."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from lorapass.passes.ir.ops import has_trait, subgraph_of
from lorapass.passes.ir.printer import NodeView
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import SizeValues
from lorapass.runtime.core.traits import Trait

TRACE, CUT_STAGES = "trace", "cut-stages"


class Frame(NamedTuple):
    """A call of a module. `key` tells it from the same module's other calls."""

    key: str
    class_name: str


@dataclass(frozen=True)
class NodeRecord:
    """A node as plain data. `fx_op` is FX's: "placeholder", "call_function", "output" and so on.

    `frames` are the calls that it runs in, from the outermost. `weight` is the name of the site
    that an input holds, `role` that of a sharded linear, and `index` what a `getitem` takes.
    """

    name: str
    fx_op: str
    op: str
    constants: str
    text: str
    inputs: tuple[str, ...]
    value: Any
    frames: tuple[Frame, ...]
    weight: str | None
    role: str | None
    index: int | None
    body: "Snapshot | None"
    traits: Trait
    caption: str


class _Entry:
    """One version of a node, shared by all the snapshots that have it."""

    def __init__(self, node: fx.Node, weight: str | None) -> None:
        self.view, self._weight = NodeView.of(node), weight
        self.body: Snapshot | None = None
        if has_trait(node, Trait.REGION) and (body := subgraph_of(node)) is not None:
            self.body = Snapshot([_Entry(inner, None) for inner in body.graph.nodes])

    @functools.cached_property
    def record(self) -> NodeRecord:
        node, op, target, args, kwargs, value, traits = self.view
        sources: list[fx.Node] = []
        fx.map_arg((args, kwargs), sources.append)
        calls = node.meta.get("nn_module_stack", {}).items()
        return NodeRecord(
            node.name,
            node.op,
            op,
            self.view.constants(),
            "" if node.op == "placeholder" else self.view.text(),
            tuple(source.name for source in sources),
            value,
            tuple(Frame(key, getattr(cls, "__name__", str(cls))) for key, (_, cls) in calls),
            self._weight,
            getattr(getattr(target, "sharding", None), "role", None),
            args[1] if target is operator.getitem and type(args[1]) is int else None,
            self.body,
            traits,
            getattr(target, "caption", ""),
        )


class Snapshot:
    """One program at one time. `graph` counts the graph breaks before it."""

    def __init__(self, entries: Sequence[_Entry], graph: int = 0, stage: int | None = None) -> None:
        self._entries, self.graph, self.stage = entries, graph, stage

    @functools.cached_property
    def nodes(self) -> list[NodeRecord]:
        return [entry.record for entry in self._entries]

    @functools.cached_property
    def op_count(self) -> int:
        ops = (e for e in self._entries if e.view.node.op not in ("placeholder", "output"))
        return sum(1 + (entry.body.op_count if entry.body else 0) for entry in ops)

    def lines(self) -> Iterator[str]:
        for node in self.nodes:
            if node.fx_op != "placeholder":
                yield node.text
                yield from (f"    {line}" for line in (node.body.lines() if node.body else ()))

    def __getstate__(self) -> dict[str, Any]:
        """Its records in place of its FX nodes, which cannot be pickled."""
        return {**vars(self), "nodes": self.nodes, "op_count": self.op_count, "_entries": ()}


class Graphs(Mapping[str, str]):
    """The text of the graphs after each pass, by the pass's name. The first is `"trace"`."""

    def __init__(self) -> None:
        self.snapshots: dict[str, list[Snapshot]] = {}
        self.sizes: dict[int, SizeValues] = {}
        self._graph = -1
        self._latest: dict[fx.Node, _Entry] = {}

    def record(self, name: str, program: Program, stage: int | None = None) -> None:
        """Keep `program` as it is after the pass `name`. `"trace"` begins a new graph."""
        self._graph += name == TRACE
        entries = {}
        for node in program.graph.nodes:
            entry = self._latest.get(node)
            if entry is None or not entry.view.is_current():
                entry = _Entry(node, program.names.get(node))
            entries[node] = entry
        self._latest = entries
        snapshot = Snapshot(list(entries.values()), self._graph, stage)
        self.snapshots.setdefault(name, []).append(snapshot)

    def record_sizes(self, sizes: SizeValues) -> None:
        """Keep the values of the latest graph's dynamic sizes."""
        self.sizes[self._graph] = sizes

    def op_count(self, name: str) -> int:
        return sum(snapshot.op_count for snapshot in self.snapshots[name])

    def __getitem__(self, name: str) -> str:
        lines: list[str] = []
        for number, snapshot in enumerate(self.snapshots[name]):
            if number and not snapshot.stage:
                lines.append("-- next graph --")
            if snapshot.stage is not None:
                lines.append(f"-- stage {snapshot.stage} --")
            lines += snapshot.lines()
        return "\n".join(lines)

    def __contains__(self, name: object) -> bool:
        return name in self.snapshots

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshots)

    def __len__(self) -> int:
        return len(self.snapshots)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": {}}
