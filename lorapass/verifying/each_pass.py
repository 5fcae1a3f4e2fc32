"""What `verify(each_pass=True)` adds: a plan that the check can run, and the ranks' verdict."""

import dataclasses

from lorapass.compiler.numbers_check import NumbersCheck
from lorapass.config.plan import Plan
from lorapass.distributed.agreement import from_everyone
from lorapass.notices import notice


def without_stages(plan: Plan) -> Plan:
    """The plan with replicas in place of its stages, so that each rank has every layer."""
    notice(
        "a stage cannot run the whole graph, so the passes are compared in a run without stages; "
        "cut-stages is covered by the comparison with plain autograd alone"
    )
    return dataclasses.replace(plan, pp=1, dp=plan.dp * plan.pp, cuts=())


def first_fault(check: NumbersCheck, plan: Plan) -> str | None:
    """What the check has found, on the lowest rank that has found something. A collective call."""
    faults = from_everyone(check.fault) if plan.world_size > 1 else [check.fault]
    return next(filter(None, faults), None)
