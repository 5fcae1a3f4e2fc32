"""Bring the operands of a spelt-out attention into the shape `[rows, heads, ., .]`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass, is_returned
from lorapass.passes.ir.dims import permutation_of
from lorapass.passes.ir.edit import call
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.runtime.core.op import broadcast
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait


class NotLiftedError(Exception):
    """Says why an attention stays as the model wrote it."""


class HeadShapes:
    """Inserts views before the node `before`, for an attention with so many `rows` and `heads`.

    A model may hold those in any leading dims, and in other ones at each step: the step's `batch`.
    """

    def __init__(self, before: fx.Node, sizes: Sizes, rows: Any, heads: Any) -> None:
        self.before, self.rows, self.heads = before, rows, heads
        self._sizes = sizes

    def by_heads(
        self, node: fx.Node, batch: Shape, shape: Shape | None = None, may_share: bool = False
    ) -> fx.Node:
        """`node`, seen as `shape`, with four dims. Rows or heads that it repeats over stay 1.

        If it `may_share`, so may each group of consecutive heads have one.
        """
        shape = type_of(node).shape if shape is None else shape
        *own, tokens, last = shape = (1,) * (len(batch) + 2 - len(shape)) + shape
        if all(size == 1 for size in own):
            return self.reshaped(node, (1, 1, tokens, last))
        if len(batch) < 2 or batch[0] != self.rows:
            whole = self.expanded(self.reshaped(node, shape), (*batch, tokens, last))
            return self.reshaped(whole, (self.rows, self.heads, tokens, last))
        rows, *heads = own
        shares = (heads == [*batch[1:at], *[1] * (len(batch) - at)] for at in range(1, len(batch)))
        if not (math.prod(heads) == 1 or (may_share and any(shares))):
            heads = list(batch[1:])
            node = self.expanded(self.reshaped(node, shape), (rows, *heads, tokens, last))
        return self.reshaped(node, (rows, math.prod(heads), tokens, last))

    def with_heads(self, node: fx.Node, heads: Any) -> fx.Node:
        """A tensor of four dims, in which each head is repeated until there are so many."""
        rows, own, *rest = type_of(node).shape
        if own == heads:
            return node
        spaced = self.reshaped(node, (rows, own, 1, *rest))
        repeated = self.expanded(spaced, (rows, own, heads // own, *rest))
        return self.reshaped(repeated, (rows, heads, *rest))

    def permuted(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        if list(order) == sorted(order):
            return node
        source = source_behind(node, Trait.PERMUTE)
        if source and (own := permutation_of(node)) and [own[d] for d in order] == sorted(order):
            return source
        shape = tuple(type_of(node).shape[dim] for dim in order)
        return call(self.before, "permute", (node, *order), type_of(node).but(shape=shape))

    def reshaped(self, node: fx.Node, shape: Shape) -> fx.Node:
        earlier: fx.Node | None = node
        while earlier is not None:
            if type_of(earlier).shape == shape:
                return earlier
            earlier = source_behind(earlier, Trait.RESHAPE)
        return self._view("reshape", node, shape)

    def expanded(self, node: fx.Node, shape: Shape) -> fx.Node:
        return node if type_of(node).shape == shape else self._view("expand", node, shape)

    def combined(self, function: Callable[..., Any], *operands: Any) -> fx.Node:
        """Insert an elementwise op on tensors and numbers, whose dtype is the tensors' widest."""
        types = [type_of(each) for each in operands if is_tensor(each)]
        dtype = types[0].dtype
        for each in types:
            dtype = torch.promote_types(dtype, each.dtype)
        is_trained = any(each.requires_grad for each in types)
        result = types[0].but(shape=broadcast(types), dtype=dtype, requires_grad=is_trained)
        return call(self.before, function, operands, result)

    def built(self, size: Any) -> Any:
        """A size or a shape, as operands."""
        if not self._sizes.can_build(size):
            raise NotLiftedError("its sizes depend on data")
        return self._sizes.build(size)

    def _view(self, method: str, node: fx.Node, shape: Shape) -> fx.Node:
        return call(self.before, method, (node, self.built(shape)), type_of(node).but(shape=shape))


def source_behind(node: fx.Node, trait: Trait) -> fx.Node | None:
    """The operand of a view with this trait, if reading that in its place changes nothing."""
    if not has_trait(node, trait) or is_returned(node):
        return None
    source = tensor_inputs(node)[0]
    if not is_tensor(source) or not can_bypass(node):
        return None
    return source if type_of(source).dtype == type_of(node).dtype else None
