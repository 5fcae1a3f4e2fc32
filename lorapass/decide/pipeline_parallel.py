"""Decide which pipeline stage holds each weight."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from lorapass.config.plan import Plan
from lorapass.decide.decisions import Pipeline, SiteDecision
from lorapass.errors import PlanError, did_you_mean
from lorapass.passes.ir.program import Program, Skip
from lorapass.passes.pipeline_parallel.choose_stages import StageUnit, balance, find_blocks

INTERLEAVED_STAGES_PER_RANK = 2


def decide_stages(
    weightless: nn.Module,
    program: Program,
    sites: Sequence[SiteDecision],
    trained: Sequence[str],
    plan: Plan,
) -> tuple[Pipeline, list[Skip]]:
    """The stages for the graph of a dry run: balanced, or at the plan's `cuts`."""
    blocks = find_blocks(program, {site.shared_as for site in sites if site.rank}, trained)
    if plan.pp > len(blocks):
        raise PlanError(
            f"pp={plan.pp} is more stages than this model's graph can be cut into: the largest "
            f"that works is pp={len(blocks)}"
        )
    count = plan.pp * (INTERLEAVED_STAGES_PER_RANK if plan.schedule == "interleaved" else 1)
    skipped = []
    if count > len(blocks) and not plan.cuts:
        reason = (
            f"the graph gives {len(blocks)} stages, not {count}, so each rank runs one, by 1F1B"
        )
        skipped.append(Skip("interleaving", "stages", reason))
        count = plan.pp
    starts = _named_starts(blocks, sites, plan, count) if plan.cuts else balance(blocks, count)
    stages = [blocks[start:end] for start, end in itertools.pairwise([*starts, len(blocks)])]
    costs = [sum(block.cost for block in stage) for stage in stages]
    shares = tuple(cost / max(sum(costs), 1) for cost in costs)
    return Pipeline(shares, _holders(weightless, stages, trained)), skipped


def _holders(
    weightless: nn.Module, stages: Sequence[Sequence[StageUnit]], trained: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """By the path of each matrix or trained parameter, the stages that read it."""
    users: dict[str, set[int]] = defaultdict(set)
    for number, stage in enumerate(stages):
        for name in itertools.chain.from_iterable(block.weights for block in stage):
            users[name].add(number)
    holders, previous = {}, 0
    for name, parameter in weightless.named_parameters():
        if parameter.ndim > 1 or name in trained:
            # A weight that the graph never reads stays with the one declared before it.
            holders[name] = tuple(sorted(users.get(name, {previous})))
            previous = holders[name][0]
    return holders


def _named_starts(
    blocks: Sequence[StageUnit], sites: Sequence[SiteDecision], plan: Plan, count: int
) -> list[int]:
    """The first block of each stage, from the modules that the plan's `cuts` name."""
    if len(plan.cuts) != count - 1:
        raise PlanError(f"{count} stages need {count - 1} cuts, but cuts names {len(plan.cuts)}")
    starts = [0]
    for cut in plan.cuts:
        inside = {site.shared_as for site in sites if f"{site.name}.".startswith(f"{cut}.")}
        found = [index for index, block in enumerate(blocks) if inside.intersection(block.linears)]
        if not inside:
            modules = {site.name.rsplit(".", n)[0] for site in sites for n in range(3)}
            raise PlanError(
                f"cut {cut!r} names no module with a linear.{did_you_mean(cut, modules)}"
            )
        if not found or found[0] <= starts[-1] or blocks[found[0]].linears[0] not in inside:
            raise PlanError(
                f"no stage can begin at cut {cut!r}: name modules such as a layer, its attention "
                "or its MLP, in the order in which they run, and not the first"
            )
        starts.append(found[0])
    return starts


def idle_share(costs: Sequence[float], plan: Plan) -> float:
    """The share of a step that a rank waits on average, if sending takes no time.

    The busiest rank works on every micro-batch, and waits for the first to reach it and the last to
    leave. Interleaving shortens that wait.
    """
    loads = [sum(costs[rank :: plan.pp]) for rank in range(plan.pp)]
    wait = (sum(loads) - max(loads)) / (len(costs) // plan.pp)
    duration = plan.microbatches * max(loads) + wait
    return max(0.0, 1 - plan.microbatches * sum(loads) / plan.pp / duration) if duration else 0.0
