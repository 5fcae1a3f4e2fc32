"""The sizes of a graph's tensors, for one batch shape on one tensor-parallel rank.

The graph is that of one rank. Where shards are uneven, another rank's local values are taken to be
larger or smaller as the columns that make them are.
"""

import contextlib
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import sites_of
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.rules import Calls
from lorapass.passes.ir.sizes import SizeValues
from lorapass.passes.ir.values import is_tensor, tensor_inputs, tuple_item, types_in, value_of
from lorapass.runtime.core.op_costs import Rank
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.linear.site_op import share_of


class Values(Calls):
    """The sizes of a graph's values as numbers, on one rank.

    A size that depends on data counts as `tokens`, the tokens of the micro-batch.
    """

    def __init__(self, sizes: SizeValues, tokens: int, on_gpu: bool) -> None:
        super().__init__()
        self._sizes, self.tokens, self.rank = sizes, tokens, Rank(on_gpu, sizes.tp_rank)
        self._numbers: dict[Any, int] = {}
        self._shares: dict[fx.Node, tuple[float, ...]] = {}

    def admit(self, node: Any) -> None:
        """Find how this rank's part of a node compares with the traced one's. Go in graph order."""
        if has_trait(node, Trait.LINEAR) and node.target.sharding is not None:
            if node.target.is_column:
                sites = (site for site, _ in sites_of(node))
                self._shares[node] = tuple(share_of(site, self.rank.tp_rank) for site in sites)
        elif not has_trait(node, Trait.GATHERS):
            source = next((s for s in tensor_inputs(node) if s in self._shares), None)
            if source is not None and (count := len(list(types_in(node)))):
                self._shares[node] = (self._shares[source][item_index(node) or 0],) * count

    def number(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = self.tokens
            with contextlib.suppress(TypeError):
                self._numbers[size] = self._sizes.of(size)
        return self._numbers[size]

    def shape(self, node: Any) -> tuple[int, ...]:
        """The shape of its first tensor, on the traced rank."""
        return tuple(map(self.number, next(types_in(node)).shape))

    def counts(self, node: fx.Node) -> list[Any]:
        counts = super().counts(node)
        shares = self._shares.get(node, [1] * len(counts))
        return [count * share for count, share in zip(counts, shares, strict=True)]

    def elements(self, node: fx.Node) -> float:
        return sum(self.counts(node))

    def bytes(self, node: fx.Node) -> float:
        return sum(self.bytes_of_items(node))

    def bytes_of_items(self, node: fx.Node) -> list[float]:
        pairs = zip(self.counts(node), types_in(node), strict=True)
        return [count * tensor_type.dtype.itemsize for count, tensor_type in pairs]


def item_index(node: fx.Node) -> int | None:
    """If the node takes a tensor out of a tuple: which of the tuple's tensors."""
    if (item := tuple_item(node)) is None or not is_tensor(node):
        return None
    source, index = item
    return sum(isinstance(each, TensorType) for each in value_of(source)[:index])
