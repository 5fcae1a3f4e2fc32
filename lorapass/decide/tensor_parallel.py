"""Decide which weights the tensor-parallel ranks divide, and how."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from lorapass.decide.decisions import SiteDecision
from lorapass.decide.find_linears import HEAD, Linear
from lorapass.passes.analysis.weight_usage import Usage
from lorapass.passes.ir.program import Program, Skip
from lorapass.passes.tensor_parallel.choose_roles import (
    Roles,
    choose_roles,
    sharding_of,
    tiled_split,
)
from lorapass.runtime.core.sharding import COLUMN, Peers, Sharding
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.format import WeightFormat

# A head with fewer classes for each rank costs less than its collectives would.
_LEAST_CLASSES = 8


class Shards(NamedTuple):
    sites: tuple[SiteDecision, ...]
    tables: tuple[SiteDecision, ...]
    skipped: list[Skip]


def decide_shards(
    twin: nn.Module,
    program: Program,
    usages: Mapping[str, Usage],
    linears: Sequence[Linear],
    sites: Sequence[SiteDecision],
    peers: Peers,
) -> Shards:
    obstacles = {each.shared_as: why for each in linears if (why := _obstacle(each, peers))}
    heads = {e.shared_as: e for e in linears if e.reason_to_keep == HEAD}
    candidates = {each.shared_as for each in linears} - obstacles.keys() - heads.keys()
    roles = choose_roles(program, candidates, peers)
    for name in heads.keys() - obstacles.keys():
        roles.shardings[name] = _by_vocabulary(heads[name].shape[0], peers)
    roles.reasons |= obstacles
    vocabularies = {heads[name].shape[0] for name in heads.keys() - obstacles.keys()}
    tables = tuple(_tables(twin, usages, roles, vocabularies, peers))
    sharded, skipped = [], []
    for site in sites:
        sharding = roles.shardings.get(site.shared_as)
        if sharding is not None:
            site = dataclasses.replace(site, site=site.site.sharded(sharding))
        if sharding is None or not sharding.divides:
            reason = (
                "every rank needs all of its result" if sharding else roles.reasons[site.shared_as]
            )
            skipped.append(Skip(site.name, "shard", f"it stays replicated: {reason}"))
        sharded.append(site)
    return Shards(tuple(sharded), tables, skipped)


def _obstacle(linear: Linear, peers: Peers) -> str | None:
    usage = linear.usage
    if usage is None or not usage.layouts:
        return "no matmul of the traced graph reads it"
    is_head = linear.reason_to_keep == HEAD
    if usage.has_other_use or len(usage.layouts) > 1 or (usage.is_looked_up and not is_head):
        return "its weight has another use too"
    if is_head:
        return "it has too few classes" if linear.shape[0] < _LEAST_CLASSES * peers.size else None
    return linear.reason_to_keep


def _by_vocabulary(size: int, peers: Peers) -> Sharding:
    return sharding_of(COLUMN, tiled_split(0, size, peers.size), peers)


def _tables(
    twin: nn.Module, usages: Mapping[str, Usage], roles: Roles, vocabularies: set[int], peers: Peers
) -> Iterator[SiteDecision]:
    """The embeddings of a sharded head's vocabulary, whether they are tied to it or not."""
    first_path = {id(parameter): name for name, parameter in twin.named_parameters()}
    for path, module in twin.named_modules():
        if not isinstance(module, nn.Embedding) or len(module.weight) not in vocabularies:
            continue
        shared_as = first_path[id(module.weight)]
        usage = usages.get(shared_as, Usage())
        is_alone = usage.is_looked_up and not usage.layouts and not usage.has_other_use
        if shared_as in roles.shardings or (is_alone and shared_as not in roles.reasons):
            rows, cols = module.weight.shape
            site = Site(WeightFormat("none", rows, cols)).sharded(_by_vocabulary(rows, peers))
            yield SiteDecision(path, f"{path}.weight", shared_as, site, 0)
