"""The MC2 pass: overlap a matmul with its collective, chunk by chunk, where that costs less."""

import dataclasses
import math
from dataclasses import dataclass

from lorapass.passes.ir.program import Program
from lorapass.passes.rates import CPU_RANK, GPU_RANK, SHARED_MEMORY, TypicalRank
from lorapass.runtime.core.rules import NEVER
from lorapass.runtime.ops.sharded.linear import ShardedLinears


@dataclass(frozen=True)
class FuseCollectives:
    """Tells each sharded linear from how many tokens on to fuse. `mode` is the plan's `mc2`."""

    mode: str
    name = "fuse-collectives"

    def apply(self, program: Program) -> None:
        rank = GPU_RANK if program.target.device == "cuda" else CPU_RANK
        for node in program.nodes:
            if isinstance(node.target, ShardedLinears):
                fused_from = self._thresholds(node.target, rank)
                node.target = dataclasses.replace(node.target, fused_from=fused_from)

    def _thresholds(self, op: ShardedLinears, rank: TypicalRank) -> tuple[int, int]:
        """Through shared memory, which only CPUs use, and through the rank's link."""
        if self.mode == "auto":
            return _break_even(op, CPU_RANK._replace(link=SHARED_MEMORY)), _break_even(op, rank)
        return (0, 0) if self.mode == "on" else (NEVER, NEVER)


def _break_even(op: ShardedLinears, rank: TypicalRank) -> int:
    """The tokens from which fusing pays. It depends on whole shapes, so all ranks agree.

    Fusing saves the time that the other ranks' rows travel. It costs a kernel call for each rank in
    place of one, and each call decodes the weights again.
    """
    ranks, formats = op.tp_group.size, [site.whole_format for site in op.sites]
    weights = sum(format.rows * format.cols for format in formats) / ranks
    cost = (ranks - 1) * (rank.chunk_seconds + weights / rank.weights)
    width = formats[0].cols if op.is_column else formats[0].rows
    return math.ceil(cost / (4 * max(width, 1) / rank.link.bandwidth * (ranks - 1) / ranks))
