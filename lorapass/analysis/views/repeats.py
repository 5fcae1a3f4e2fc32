"""Put back, as one op each, the layers that a trace left out because they repeat another."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lorapass.analysis.views.dataflow import WHOLE, Operation
from lorapass.passes.analysis.snapshots import Frame

REPEAT = "repeated layer"


class Repeats:
    """The layers that a trace left out.

    `repeats` has the path of the layer that stands for each. `sites` are in their order.
    """

    def __init__(self, repeats: Mapping[str, str], sites: Sequence[str]) -> None:
        self._repeats = repeats
        self._depth = next(iter(repeats), "").count(".") + 1
        self._following: dict[str, list[str]] = defaultdict(list)
        traced = ""
        for layer in dict.fromkeys(map(self._layer_of, sites)):
            if layer in repeats:
                self._following[traced].append(layer)
            else:
                traced = layer

    def restore(self, operations: list[Operation]) -> list[Operation]:
        """The operations, with one more for each layer that was left out."""
        frames = self._frames(operations)
        ends = {}
        for layer in self._following.keys() & frames.keys():
            inside = [each for each in operations if frames[layer][-1] in each.node.frames]
            ends[inside[-1].id] = layer
        restored: list[Operation] = []
        replaced: dict[str, str] = {}
        for operation in operations:
            sources = tuple(replaced.get(source, source) for source in operation.sources)
            restored.append(dataclasses.replace(operation, sources=sources))
            for layer in self._following.get(ends.get(operation.id, ""), ()):
                if (calls := frames.get(self._repeats[layer])) is not None:
                    restored.append(self._stand_in(layer, calls, restored[-1], operations))
                    replaced[operation.id] = layer
        return restored

    def _layer_of(self, site: str) -> str:
        return ".".join(site.split(".")[: self._depth])

    def _frames(self, operations: Sequence[Operation]) -> dict[str, tuple[Frame, ...]]:
        """For each layer, the calls down to the first that reads no other layer's sites."""
        readers: dict[tuple[Frame, ...], set[str]] = defaultdict(set)
        for operation in operations:
            calls = operation.node.frames
            for depth in range(1, len(calls) + 1):
                readers[calls[:depth]].update(map(self._layer_of, operation.sites))
        inner_first = sorted(readers, key=len, reverse=True)
        return {min(readers[calls]): calls for calls in inner_first if len(readers[calls]) == 1}

    def _stand_in(
        self, layer: str, calls: tuple[Frame, ...], last: Operation, operations: Sequence[Operation]
    ) -> Operation:
        first = self._repeats[layer]
        weights = tuple(
            weight._replace(site=layer + weight.site.removeprefix(first))
            for operation in operations
            if calls[-1] in operation.node.frames
            for weight in operation.weights
            if weight.site
        )
        frames = (*calls[:-1], calls[-1]._replace(key=layer))
        node = dataclasses.replace(
            last.node, name=layer, op=REPEAT, constants=f"as {first}", text="", frames=frames
        )
        return dataclasses.replace(
            last, id=layer, node=node, sources=(last.id,), weights=weights, shard=WHOLE
        )
