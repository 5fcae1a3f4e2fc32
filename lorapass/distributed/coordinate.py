"""Where a rank stands among a plan's ranks. Tensor-parallel ranks are neighbours."""

from typing import NamedTuple

from lorapass.config.plan import Plan
from lorapass.runtime.core.sharding import Peers


class Place(NamedTuple):
    dp: int = 0
    pp: int = 0
    tp: int = 0

    @staticmethod
    def of(rank: int, plan: Plan) -> "Place":
        return Place(rank // (plan.pp * plan.tp), rank // plan.tp % plan.pp, rank % plan.tp)

    def peers(self, plan: Plan) -> Peers:
        first = (self.dp * plan.pp + self.pp) * plan.tp
        return Peers(tuple(range(first, first + plan.tp)), self.tp, plan.mc2)
