"""Where a rank stands among a plan's ranks. Tensor-parallel ranks are neighbours."""

from typing import NamedTuple

from lorapass.config.plan import Plan
from lorapass.runtime.core.sharding import TpGroup


class MeshCoordinate(NamedTuple):
    """A rank's index along the data-, pipeline- and tensor-parallel dims of the mesh."""

    dp: int = 0
    pp: int = 0
    tp: int = 0

    @staticmethod
    def of(rank: int, plan: Plan) -> "MeshCoordinate":
        return MeshCoordinate(
            rank // (plan.pp * plan.tp), rank // plan.tp % plan.pp, rank % plan.tp
        )

    def tp_group(self, plan: Plan) -> TpGroup:
        first = (self.dp * plan.pp + self.pp) * plan.tp
        return TpGroup(tuple(range(first, first + plan.tp)), self.tp, plan.mc2)
