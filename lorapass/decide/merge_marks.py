"""The mark on a model that was merged into dequantized weights.

Each of its weights lies just beside a value of the old format. Quantizing to that format again
would round them all back, and so undo the adapter.
"""

import dataclasses
from typing import Any

from torch import nn

from lorapass.config.plan import Plan
from lorapass.notices import notice

MARK = "lorapass_dequantized_from"


def mark(holder: Any, quants: set[str]) -> None:
    """Note the formats that a merge decoded, on a config or on a module that has none."""
    if quants:
        setattr(holder, MARK, sorted(quants.union(_marks(holder))))


def plan_for_merged(model: nn.Module, plan: Plan) -> Plan:
    """The plan, with the next finer format if the model is marked with the plan's own."""
    holders = (each for module in model.modules() for each in (module, vars(module).get("config")))
    marks = {quant for holder in holders for quant in _marks(holder)}
    if plan.quant not in marks:
        return plan
    finer = "none" if "int8" in marks else "int8"
    notice(
        f"the model is a merge into {plan.quant} weights, and quant={plan.quant!r} would round its "
        f"tuning away: it gets quant={finer!r}"
    )
    return dataclasses.replace(plan, quant=finer)


def _marks(holder: Any) -> list[str]:
    found = getattr(holder, "__dict__", {}).get(MARK)
    return list(map(str, found)) if isinstance(found, list) else []
