"""Spell a sharded linear with its collectives, from a whole input to a whole result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir import TensorType, call, item, type_of
from lorapass.runtime.parallel.collectives import Enter, GatherFeatures, TakeShard
from lorapass.runtime.parallel.linear import ShardedLinears
from lorapass.runtime.sharding import COLUMN, Peers, indices_in
from lorapass.runtime.sites import Operands, Site


def lower_sharded(
    node: fx.Node, site: Site, arithmetic: torch.dtype, x: fx.Node, operands: Any
) -> fx.Node:
    """The node that stands for `node`'s result."""
    sharding, result, operands = site.sharding, type_of(node), Operands(*operands)
    assert sharding is not None
    if operands.a is not None:
        a, b = entered(node, sharding.peers, [operands.a, operands.b])
        operands = operands._replace(a=a, b=b)
    op = ShardedLinears((site,), arithmetic)
    rest = ([tuple(operands)], [result.dtype])
    if sharding.role == COLUMN:
        local = call(node, op, (x, *rest), (_with_width(result, sharding.own_count),))
        return call(node, GatherFeatures(sharding), (item(node, local, 0),), result)
    own = tuple(indices_in(sharding.own_ranges).tolist())
    take = TakeShard(type_of(x).ndim - 1, sharding.features, own)
    kind = _with_width(type_of(x), len(own))
    shard = call(node, take, entered(node, sharding.peers, [x]), kind)
    return item(node, call(node, op, (shard, *rest), (result,)), 0)


def entered(before: fx.Node, peers: Peers, values: Sequence[Any]) -> list[Any]:
    """The values as local ones. Without a gradient they need nothing."""
    trained = [value for value in values if type_of(value).requires_grad]
    if not trained:
        return list(values)
    node = call(before, Enter(peers), trained, tuple(type_of(value).but() for value in trained))
    items = {value: item(before, node, index) for index, value in enumerate(trained)}
    return [items.get(value, value) for value in values]


def _with_width(kind: TensorType, width: int) -> TensorType:
    return kind.but(shape=(*kind.shape[:-1], width))
