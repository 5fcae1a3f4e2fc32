"""The MC2 pass: fuse a matmul with its collective where that costs less."""

import dataclasses
import math
from dataclasses import dataclass

from lorapass.passes.ir import Program
from lorapass.runtime.parallel.linear import NEVER, ShardedLinears

# Rough costs on one CPU core, in seconds. Only their ratios matter.
_PER_KERNEL_CALL = 100e-6
_PER_DECODED_WEIGHT = 0.15e-9
_PER_BYTE_COPIED = 0.25e-9
_PER_BYTE_SENT = 2e-9


@dataclass(frozen=True)
class FuseCollectives:
    """`mode` is the plan's `mc2`."""

    mode: str
    name = "fuse-collectives"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if isinstance(node.target, ShardedLinears):
                node.target = dataclasses.replace(node.target, fused_from=self._from(node.target))

    def _from(self, op: ShardedLinears) -> tuple[int, int]:
        if self.mode == "auto":
            return _break_even(op, _PER_BYTE_COPIED), _break_even(op, _PER_BYTE_SENT)
        return (0, 0) if self.mode == "on" else (NEVER, NEVER)


def _break_even(op: ShardedLinears, seconds_per_byte: float) -> int:
    """The tokens from which fusing pays. It depends on whole shapes, so all ranks agree.

    Fusing saves the time that the other ranks' rows travel. It costs a kernel call for each rank in
    place of one, and each call decodes the weights again.
    """
    ranks, formats = op.peers.size, [site.whole_format for site in op.sites]
    weights = sum(format.rows * format.cols for format in formats) / ranks
    cost = (ranks - 1) * (_PER_KERNEL_CALL + weights * _PER_DECODED_WEIGHT)
    width = formats[0].cols if op.is_column else formats[0].rows
    return math.ceil(cost / (4 * max(width, 1) * seconds_per_byte * (ranks - 1) / ranks))
