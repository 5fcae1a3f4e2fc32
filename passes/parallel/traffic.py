"""List the collectives that a rewritten graph makes in one step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.ir import Program, TensorType, type_of, value_of
from lorapass.passes.stages.cutting import Stage
from lorapass.passes.vocabulary import MATMUL_OPS, op_name
from lorapass.runtime.loss import HeadLoss
from lorapass.runtime.parallel.collectives import (
    Enter,
    GatherFeatures,
    GatherTokens,
    SplitTokens,
    SumRanks,
)
from lorapass.runtime.parallel.embedding import ShardedEmbedding
from lorapass.runtime.parallel.linear import NEVER, ShardedLinears
from lorapass.runtime.recompute import Recomputed
from lorapass.runtime.sites import Site, activation_dtype

ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all-gather", "reduce-scatter", "all-reduce"
SEND = "send"
FORWARD, BACKWARD, RECOMPUTE = "forward", "backward", "recompute"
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


def collectives_in(program: Program) -> Iterator[Collective]:
    return _collectives(program.graph, program.names)


def collectives_of_stages(stages: Sequence[Stage]) -> Iterator[Collective]:
    """Those within each stage, and what it sends to its neighbours."""
    for number, stage in enumerate(stages):
        found = list(collectives_in(stage.program))
        for kind in stage.sent if number + 1 < len(stages) else ():
            found.append(Collective(f"to stage {number + 1}", SEND, FORWARD, _bytes(kind)))
        for kind in (kind for kind in stage.received if kind.requires_grad):
            found.append(Collective(f"to stage {number - 1}", SEND, BACKWARD, _bytes(kind)))
        yield from (collective._replace(stage=number) for collective in found)


def _collectives(graph: fx.Graph, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    for node in graph.nodes:
        if isinstance(node.target, Recomputed):
            body = node.target.body.graph
            inputs = zip(body.find_nodes(op="placeholder"), node.args, strict=True)
            for each in _collectives(body, {i: names[o] for i, o in inputs if o in names}):
                yield each
                if each.phase == FORWARD:
                    yield each._replace(phase=RECOMPUTE)
        elif isinstance(node.target, ShardedLinears):
            yield from _of_linears(node, names)
        else:
            yield from _of_other_op(node, names)


def _of_linears(node: Any, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    op, x, operands, result = node.target, type_of(node.args[0]), node.args[1], value_of(node)[0]
    name = " + ".join(names.get(site[0], site[0].name) for site in operands)
    tokens = math.prod((result if op.is_column else x).shape[:-1])
    values = tokens * (x if op.is_column else result).shape[-1]
    gathered, summed = values * activation_dtype(op.arithmetic).itemsize, values * _SUM_BYTES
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
    if isinstance(op, Enter):
        is_bucket = all(type_of(value).is_parameter for value in node.args)
        values = sum(math.prod(type_of(value).shape) for value in node.args)
        name = "adapter gradients" if is_bucket else node.args[0].name
        yield Collective(name, ALL_REDUCE, BACKWARD, values * _SUM_BYTES)
    elif isinstance(op, GatherFeatures):
        widest = max(sum(stop - start for start, stop in own) for own in op.sharding.ranges)
        padded = type_of(node).but(
            shape=(*type_of(node).shape[:-1], widest, op.sharding.peers.size)
        )
        yield Collective(_weight_name(node, names), ALL_GATHER, FORWARD, _bytes(padded))
    elif isinstance(op, SumRanks):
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
        # As if every token had a label.
        name, x = names.get(node.args[1][0], "head"), type_of(node.args[0])
        tokens = math.prod(type_of(node.args[3]).shape)
        yield Collective(name, ALL_GATHER, FORWARD, 3 * op.site.sharding.peers.size * tokens * 4)
        if x.requires_grad:
            yield Collective(name, ALL_REDUCE, BACKWARD, tokens * x.shape[-1] * _SUM_BYTES)


def _weight_name(gather: Any, names: Mapping[fx.Node, str]) -> str:
    local = gather.args[0]
    while op_name(local.args[0]) not in MATMUL_OPS:
        local = local.args[0]
    return names.get(local.args[0].args[1][local.args[1]][0], gather.name)


def _bytes(kind: TensorType) -> Any:
    return math.prod(kind.shape) * kind.dtype.itemsize
