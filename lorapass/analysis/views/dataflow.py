"""The snapshots after one pass as a flat list of operations, without the IR's bookkeeping.

Weights become attributes of the ops that read them. Sizes, items of tuples and the wrappers of
recomputed regions disappear, and stages are joined where one receives what the other sends.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lorapass.passes.analysis.snapshots import CUT_STAGES, Graphs, NodeRecord, Snapshot
from lorapass.passes.ir.printer import input_label
from lorapass.runtime.core.sharding import COLUMN
from lorapass.runtime.core.tensor_type import TensorType, shard_of
from lorapass.runtime.core.traits import Trait

WHOLE, LOCAL, TOKENS, COLLECTIVE = "whole", "local", "tokens", "collective"


class Weight(NamedTuple):
    """A parameter that an op reads. `site` is None for an adapter, a bias or a norm's scale."""

    label: str
    site: str | None
    tensor_type: TensorType


@dataclass(frozen=True)
class Operation:
    """One op of a graph, with what it reads.

    `id` stays the same from pass to pass. `stage` is None if several stages compute it.
    `shard` is a linear's role, or else how the ranks divide the result.
    """

    id: str
    node: NodeRecord
    sources: tuple[str, ...]
    weights: tuple[Weight, ...]
    shard: str
    types: tuple[str, ...]
    stage: int | None
    is_recomputed: bool

    @property
    def sites(self) -> list[str]:
        return [weight.site for weight in self.weights if weight.site is not None]

    @property
    def is_local(self) -> bool:
        """Whether each rank gets only some of the result's features."""
        is_column = self.node.role == COLUMN and self.shard == COLUMN
        return self.shard == LOCAL or (is_column and Trait.EMBEDDING not in self.node.traits)


# What a name stands for: an op's id, a weight, a region's results, or nothing worth drawing.
_Meaning = str | Weight | list[Any] | None


class Dataflow:
    """The operations after each pass. `shards` has the role of each sharded site."""

    def __init__(self, graphs: Graphs, shards: Mapping[str, str | None]) -> None:
        self._graphs, self._shards = graphs, shards
        staged = self._read(CUT_STAGES) if CUT_STAGES in graphs else []
        self._stages = {operation.id: operation.stage for operation in staged}

    def after(self, name: str) -> list[Operation]:
        """The operations after a pass.

        One that is gone before stages are cut gets the stage of the next one that is not.
        """
        operations, stage = self._read(name), None
        for index, operation in reversed(list(enumerate(operations)) if self._stages else []):
            own = self._stages.get(operation.id, stage)
            operations[index] = dataclasses.replace(operation, stage=own)
            stage = stage if own is None else own
        return operations

    def _read(self, name: str) -> list[Operation]:
        reader = _Reader(self._graphs, self._shards)
        sent: list[_Meaning] = []
        for snapshot in self._graphs.snapshots[name]:
            sent = reader.read(snapshot, snapshot, sent if snapshot.stage else [])
        return list(reader.operations.values())


class _Reader:
    """Collects the `operations` of the snapshots after one pass."""

    def __init__(self, graphs: Graphs, shards: Mapping[str, str | None]) -> None:
        self._graphs, self._shards = graphs, shards
        self._types: dict[tuple[int, TensorType], str] = {}
        self.operations: dict[str, Operation] = {}

    def read(self, snapshot: Snapshot, outer: Snapshot, given: Sequence[_Meaning]) -> list[Any]:
        """The results of a graph, or of a region in `outer`, whose last inputs are `given`."""
        inputs = [node.name for node in snapshot.nodes if node.fx_op == "placeholder"]
        meanings = dict(zip(reversed(inputs), reversed(given), strict=False))
        values = {node.name: node.value for node in snapshot.nodes}
        for node in snapshot.nodes:
            if node.name in meanings:
                continue
            read = [meanings[name] for name in node.inputs]
            if node.fx_op == "output":
                return read
            if node.body is not None:
                meanings[node.name] = self.read(node.body, outer, read)
            elif node.index is not None and isinstance(values[node.inputs[0]], tuple):
                meanings[node.name] = read[0][node.index] if isinstance(read[0], list) else read[0]
            elif node.fx_op == "placeholder" and _is_held(node):
                meanings[node.name] = Weight(input_label(node.name), node.weight, node.value)
            elif _tensors(node.value) or (node.value is None and node.inputs):
                meanings[node.name] = self._add(node, read, outer, snapshot is not outer)
            else:
                meanings[node.name] = None
        return []

    def _add(
        self, node: NodeRecord, read: list[_Meaning], where: Snapshot, is_recomputed: bool
    ) -> str:
        id = f"{node.name}, graph {where.graph + 1}" if where.graph else node.name
        if (earlier := self.operations.get(id)) is not None:
            if earlier.node.text == node.text:
                self.operations[id] = dataclasses.replace(earlier, stage=None)
                return id
            id = f"{id}, stage {where.stage}"
        sources = tuple(dict.fromkeys(each for each in read if isinstance(each, str)))
        weights = tuple(each for each in read if isinstance(each, Weight))
        types = tuple(self._type(each, where.graph) for each in _tensors(node.value))
        shard = self._shard(node, sources, weights)
        self.operations[id] = Operation(
            id, node, sources, weights, shard, types, where.stage, is_recomputed
        )
        return id

    def _shard(self, node: NodeRecord, sources: Sequence[str], weights: Sequence[Weight]) -> str:
        if Trait.COLLECTIVE in node.traits:
            return COLLECTIVE
        roles = (self._shards.get(weight.site or "") for weight in weights)
        if role := node.role or next(filter(None, roles), None):
            return role
        if Trait.TAKES_SHARD in node.traits or any(self.operations[id].is_local for id in sources):
            return LOCAL
        sizes = (size for tensor_type in _tensors(node.value) for size in tensor_type.shape)
        return TOKENS if any(getattr(size, "func", None) == shard_of for size in sizes) else WHOLE

    def _type(self, tensor_type: TensorType, graph: int) -> str:
        """A type as text, with the sizes of one micro-batch, unless they depend on data."""
        if (graph, tensor_type) not in self._types:
            shape = tensor_type.shape
            with contextlib.suppress(KeyError, TypeError):
                shape = self._graphs.sizes[graph].of(shape)
            dtype = str(tensor_type.dtype).removeprefix("torch.")
            dtype = dtype.replace("bfloat", "bf").replace("float", "f")
            self._types[graph, tensor_type] = f"{dtype}[{','.join(map(str, shape))}]"
        return self._types[graph, tensor_type]


def _is_held(node: NodeRecord) -> bool:
    """An input that is the model's own, and no part of a batch."""
    tensor_type = node.value
    return isinstance(tensor_type, TensorType) and bool(
        node.weight or tensor_type.is_parameter or not tensor_type.ndim
    )


def _tensors(value: Any) -> list[TensorType]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, TensorType)]
