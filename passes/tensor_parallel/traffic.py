"""List the collectives that an op of a rewritten graph makes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.ir.ops import CASTS, LAYOUT, MATMUL_OPS, op_name
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.collectives import (
    CopyToRegion,
    GatherFeatures,
    GatherTokens,
    ReduceFromRegion,
    SplitTokens,
)
from lorapass.runtime.ops.linear.site import Site, activation_dtype
from lorapass.runtime.ops.loss.head_loss import HeadLoss
from lorapass.runtime.ops.sharded.embedding import ShardedEmbedding
from lorapass.runtime.ops.sharded.linear import NEVER, ShardedLinears

ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all-gather", "reduce-scatter", "all-reduce"
SEND = "send"
FORWARD, BACKWARD, RECOMPUTE, STEP = "forward", "backward", "recompute", "step"
_SUM_BYTES = torch.float32.itemsize


class Collective(NamedTuple):
    """`bytes` is the size of the whole tensor: an expression, where shapes are dynamic.

    `fused_from` is as in `ShardedLinears`.
    """

    name: str
    kind: str
    phase: str
    bytes: Any
    fused_from: tuple[int, int] = (NEVER, NEVER)
    stage: int = 0
    group: str = "tp"


def collectives_of_node(node: fx.Node, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    of_op = _of_linears if isinstance(node.target, ShardedLinears) else _of_other_op
    return of_op(node, names)


def is_bucket(node: fx.Node) -> bool:
    """Whether it is the one all-reduce of a graph's adapter gradients."""
    return isinstance(node.target, CopyToRegion) and all(type_of(a).is_parameter for a in node.args)


def labelled_tokens(loss: Any) -> Any:
    """How many tokens a `HeadLoss` takes if the batch labels all: not what the model pads on."""
    labels = source = loss.args[3]
    while op_name(source) in LAYOUT | CASTS and is_tensor(source.args[0]):
        source = source.args[0]
    count = math.prod(type_of(labels).shape)
    if op_name(source) != "pad":
        return count
    return count - math.prod(type_of(source).shape) + math.prod(type_of(source.args[0]).shape)


def _of_linears(node: Any, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    op, x, operands, result = node.target, type_of(node.args[0]), node.args[1], value_of(node)[0]
    name = " + ".join(names.get(site[0], site[0].name) for site in operands)
    tokens = math.prod((result if op.is_column else x).shape[:-1])
    values = tokens * (x if op.is_column else result).shape[-1]
    gathered, summed = values * activation_dtype(op.compute_dtype).itemsize, values * _SUM_BYTES
    ranks = sum(type_of(site[2]).shape[0] for site in operands if site[2] is not None)
    narrow, found = tokens * ranks * _SUM_BYTES, []
    if op.is_column and op.splits_tokens:
        found.append((ALL_GATHER, FORWARD, gathered + narrow))
        if x.requires_grad or ranks:
            found.append((REDUCE_SCATTER, BACKWARD, (summed if x.requires_grad else 0) + narrow))
    elif op.splits_tokens:
        found.append((REDUCE_SCATTER, FORWARD, summed + narrow))
        if result.requires_grad:
            found.append((ALL_GATHER, BACKWARD, gathered + narrow))
    elif not op.is_column:
        found.append((ALL_REDUCE, FORWARD, summed))
    elif x.requires_grad:
        found.append((ALL_REDUCE, BACKWARD, summed))
    return (Collective(name, kind, phase, size, op.fused_from) for kind, phase, size in found)


def _of_other_op(node: Any, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    op = node.target
    if isinstance(op, CopyToRegion):
        values = sum(math.prod(type_of(value).shape) for value in node.args)
        name = "adapter gradients" if is_bucket(node) else node.args[0].name
        yield Collective(name, ALL_REDUCE, BACKWARD, values * _SUM_BYTES)
    elif isinstance(op, GatherFeatures):
        widest = max(sum(stop - start for start, stop in own) for own in op.sharding.ranges)
        padded = type_of(node).but(
            shape=(*type_of(node).shape[:-1], widest, op.sharding.tp_group.size)
        )
        yield Collective(_weight_name(node, names), ALL_GATHER, FORWARD, _bytes(padded))
    elif isinstance(op, ReduceFromRegion):
        yield Collective(_weight_name(node, names), ALL_REDUCE, FORWARD, _bytes(type_of(node)))
    elif isinstance(op, GatherTokens):
        yield Collective(node.args[0].name, ALL_GATHER, FORWARD, _bytes(type_of(node)))
    elif isinstance(op, SplitTokens) and type_of(node).requires_grad:
        whole = type_of(node).but(shape=(*map(value_of, node.args[1]), type_of(node).shape[-1]))
        yield Collective(node.args[0].name, ALL_GATHER, BACKWARD, _bytes(whole))
    elif isinstance(op, ShardedEmbedding):
        yield Collective("embedding", ALL_REDUCE, FORWARD, math.prod(type_of(node).shape) * 4)
    elif op_name(node) == "adapted_norms" and Site.decode(node.args[4]).sharding is not None:
        name = f"norms of {names.get(node.args[0])}"
        yield Collective(name, ALL_REDUCE, FORWARD, _bytes(type_of(node)))
    elif isinstance(op, HeadLoss) and op.site.sharding is not None:
        name, x = names.get(node.args[1][0], "head"), type_of(node.args[0])
        tokens = labelled_tokens(node)
        yield Collective(name, ALL_GATHER, FORWARD, 3 * op.site.sharding.tp_group.size * tokens * 4)
        if x.requires_grad:
            yield Collective(name, ALL_REDUCE, BACKWARD, tokens * x.shape[-1] * _SUM_BYTES)


def _weight_name(gather: Any, names: Mapping[fx.Node, str]) -> str:
    local = gather.args[0]
    while op_name(local.args[0]) not in MATMUL_OPS:
        local = local.args[0]
    return names.get(local.args[0].args[1][local.args[1]][0], gather.name)


def _bytes(tensor_type: TensorType) -> Any:
    return math.prod(tensor_type.shape) * tensor_type.dtype.itemsize
