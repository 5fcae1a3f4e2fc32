"""The sizes of a graph's tensors, for one batch shape on one tensor-parallel rank.

The graph is that of one rank. Where shards are uneven, another rank's local values are taken to be
larger or smaller as the columns that make them are.
"""

import contextlib
import math
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.sizes import SizeValues
from lorapass.passes.ir.values import tensor_inputs, types_in, value_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.collectives import GatherFeatures
from lorapass.runtime.ops.linear.lora_experts import LoraExperts
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.ops.sharded.linear import ShardedLinears


def share_of(site: Site, tp_rank: int) -> float:
    """The size of that rank's shard, over the size of the one in `site`."""
    if site.sharding is None:
        return 1.0
    count = sum(stop - start for start, stop in site.sharding.ranges[tp_rank])
    return count / max(site.sharding.own_count, 1)


class Values:
    """A size that depends on data counts as `tokens`, the tokens of the micro-batch."""

    def __init__(self, sizes: SizeValues, tokens: int, on_gpu: bool) -> None:
        self._sizes, self.tokens, self.on_gpu = sizes, tokens, on_gpu
        self.tp_rank = sizes.tp_rank
        self._numbers: dict[Any, int] = {}
        self._shares: dict[fx.Node, tuple[float, ...]] = {}

    def admit(self, node: fx.Node) -> None:
        """Call it for each node, in the graph's order."""
        op, count = node.target, len(list(types_in(node)))
        if isinstance(op, ShardedLinears):
            if op.is_column:
                self._shares[node] = tuple(share_of(site, self.tp_rank) for site in op.sites)
        elif isinstance(op, LoraExperts):
            if op.site.sharding is not None and not op.is_row:
                self._shares[node] = (share_of(op.site, self.tp_rank),)
        elif not isinstance(op, GatherFeatures):
            source = next((s for s in tensor_inputs(node) if s in self._shares), None)
            if source is not None and count:
                index = item_index(node)
                self._shares[node] = (self._shares[source][index or 0],) * count

    def number(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = self.tokens
            with contextlib.suppress(TypeError):
                self._numbers[size] = self._sizes.of(size)
        return self._numbers[size]

    def shape(self, node: Any) -> tuple[int, ...]:
        """Of its first tensor, on the traced rank."""
        return tuple(map(self.number, next(types_in(node)).shape))

    def elements(self, node: Any) -> float:
        return sum(count for count, _ in self._parts(node))

    def bytes(self, node: Any) -> float:
        return sum(self.bytes_of_items(node))

    def bytes_of_items(self, node: Any) -> list[float]:
        return [count * tensor_type.dtype.itemsize for count, tensor_type in self._parts(node)]

    def _parts(self, node: Any) -> list[tuple[float, TensorType]]:
        kinds = list(types_in(node)) if isinstance(node, fx.Node) else []
        shares = self._shares.get(node) if kinds else None
        return [
            (
                math.prod(map(self.number, tensor_type.shape)) * (shares[index] if shares else 1),
                tensor_type,
            )
            for index, tensor_type in enumerate(kinds)
        ]


def item_index(node: fx.Node) -> int | None:
    """If the node takes a tensor out of a tuple: which of the tuple's tensors."""
    if op_name(node) != "getitem" or not isinstance(index := node.args[1], int):
        return None
    items = value_of(node.args[0])
    if not isinstance(items, tuple) or not isinstance(items[index], TensorType):
        return None
    return sum(isinstance(item, TensorType) for item in items[:index])


def needs_gradient(node: Any) -> bool:
    return isinstance(node, fx.Node) and any(
        tensor_type.requires_grad for tensor_type in types_in(node)
    )
