"""Refuses a plan that the model cannot take, in one process and without weights."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from lorapass.analysis.evaluator import PlanEvaluator
from lorapass.config.plan import Plan
from lorapass.errors import PlanError


def check_plan(model: str, plan: Plan, images: bool) -> None:
    """Make rank 0's decisions and, for a pipeline, cut the traced graph into its stages."""
    with _silence():
        evaluator = PlanEvaluator(model, plan, images=images or None)
        evaluator.decisions(plan)
        if plan.pp == 1 or not (gaps := evaluator.dry_compilation(plan).gaps):
            return
        # A trace without weights has limits of its own. Only a graph break stops the ranks too.
        uncut = PlanEvaluator(model, dataclasses.replace(plan, pp=1, cuts=()))
        if not uncut.dry_compilation(uncut.plan).is_one_graph:
            cause = gaps[0].partition(": ")[2]
            raise PlanError(f"pp={plan.pp} needs the model as one graph, but Dynamo says: {cause}")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Hide notices, as rank 0 will give the same ones."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
