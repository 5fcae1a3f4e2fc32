"""The graph's side of the lowerings in `runtime/lowering`: each step inserts a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, cast, insert, item
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.values import type_of, types_in
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.sharding import TpGroup
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.lowering.linears import copy_to_region


@dataclass(frozen=True)
class GraphBuilder:
    """The `Builder` whose values are nodes. It inserts them ahead of `node`, which they replace."""

    node: fx.Node

    def type_of(self, value: fx.Node) -> TensorType:
        return type_of(value)

    def needs_gradient(self, value: fx.Node) -> bool:
        return type_of(value).requires_grad

    def call(self, op: Op, *arguments: Any) -> fx.Node:
        new = insert(self.node, op, *arguments)
        if has_trait(new, Trait.LINEAR):
            # No type rule knows of `no_grad`, or of later writes to the result.
            old = type_of(self.node)
            new.meta["value"] = tuple(
                old.but(shape=each.shape, dtype=each.dtype, token_dims=old.token_dims)
                for each in types_in(new)
            )
        return new

    def item(self, results: fx.Node, index: int) -> fx.Node:
        return item(self.node, results, index)

    def elementwise(self, function: Callable[[Any, Any], Any], x: fx.Node, other: Any) -> fx.Node:
        sources = [each for each in (x, other) if isinstance(each, fx.Node)]
        is_trained = self.needs_gradient(self.node) and any(map(self.needs_gradient, sources))
        result = type_of(x).but(requires_grad=is_trained, mutated=False)
        return call(self.node, function, (x, other), result)

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return cast(self.node, x, dtype)

    def transpose(self, x: fx.Node) -> fx.Node:
        *leading, rows, cols = type_of(x).shape
        result = type_of(x).but(shape=(*leading, cols, rows))
        return call(self.node, "transpose", (x, -2, -1), result)

    def expand(self, x: fx.Node, count: int) -> fx.Node:
        result = type_of(x).but(shape=(count, *type_of(x).shape[-2:]))
        return call(self.node, "expand", (x, count, -1, -1), result)

    def as_result(self, last: fx.Node) -> fx.Node:
        """Give the last step the type of `node`, with all that the trace knew of that."""
        last.meta["value"] = type_of(self.node)
        return last


def entered(before: fx.Node, tp_group: TpGroup, values: Sequence[Any]) -> list[Any]:
    """The values as local ones: behind a `CopyToRegion`, unless they have no gradient."""
    return copy_to_region(GraphBuilder(before), tp_group, values)
