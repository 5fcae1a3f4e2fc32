"""Find the layers that repeat: calls of modules of one class that read weights of equal shapes."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorapass.analysis.views.dataflow import Operation
from lorapass.analysis.views.repeats import REPEAT
from lorapass.passes.analysis.snapshots import Frame


@dataclass(frozen=True)
class Layer:
    """One call of a layer. `name` is the path that its sites share."""

    frame: Frame
    name: str
    is_traced: bool


def repeated_layers(operations: Sequence[Operation]) -> list[list[Layer]]:
    """The outermost families of equal layers, each in the order of its calls."""
    inside: dict[Frame, list[Operation]] = defaultdict(list)
    depths: dict[Frame, int] = {}
    for operation in operations:
        for depth, frame in enumerate(operation.node.frames):
            inside[frame].append(operation)
            depths[frame] = depth
    alike: dict[Any, list[Frame]] = defaultdict(list)
    for frame, members in inside.items():
        shapes = [w.tensor_type.shape for member in members for w in member.weights if w.site]
        if len(shapes) > 1:
            alike[depths[frame], frame.class_name, *shapes].append(frame)
    families: list[list[Layer]] = []
    taken: set[Frame] = set()
    for key in sorted(alike, key=lambda key: key[0]):
        frames = [f for f in alike[key] if taken.isdisjoint(inside[f][0].node.frames)]
        if len(frames) > 1:
            families.append([_layer(frame, inside[frame]) for frame in frames])
            taken.update(frames)
    return families


def typical(family: Sequence[Layer]) -> Layer:
    """The layer to show of a family.

    The first is often special: its input needs no gradient, and it may make shared tables.
    """
    return next((layer for layer in family[1:] if layer.is_traced), family[0])


def _layer(frame: Frame, operations: Sequence[Operation]) -> Layer:
    paths = (site.split(".") for operation in operations for site in operation.sites)
    parts = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*paths, strict=False))
    name = ".".join(each[0] for each in parts) or frame.class_name
    return Layer(frame, name, operations[0].node.op != REPEAT)
