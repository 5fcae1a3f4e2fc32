"""The MC2 pass: fuse a matmul with its collective where that costs less."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from lorapass.passes.ir.program import Program
from lorapass.passes.target import device_of
from lorapass.runtime.ops.sharded.linear import NEVER, ShardedLinears


class _Seconds(NamedTuple):
    """Rough costs. Only their ratios matter."""

    per_kernel_call: float
    per_decoded_weight: float
    per_byte: float


_THROUGH_SHARED_MEMORY = _Seconds(100e-6, 0.15e-9, 0.25e-9)
_THROUGH_GLOO = _Seconds(100e-6, 0.15e-9, 2e-9)
# From makers' figures, for a link between PCIe and NVLink.
_THROUGH_NCCL = _Seconds(150e-6, 2e-12, 10e-12)


@dataclass(frozen=True)
class FuseCollectives:
    """`mode` is the plan's `mc2`."""

    mode: str
    name = "fuse-collectives"

    def apply(self, program: Program) -> None:
        sent = _THROUGH_NCCL if device_of(program).type == "cuda" else _THROUGH_GLOO
        for node in program.nodes:
            if isinstance(node.target, ShardedLinears):
                fused_from = self._from(node.target, sent)
                node.target = dataclasses.replace(node.target, fused_from=fused_from)

    def _from(self, op: ShardedLinears, sent: _Seconds) -> tuple[int, int]:
        if self.mode == "auto":
            return _break_even(op, _THROUGH_SHARED_MEMORY), _break_even(op, sent)
        return (0, 0) if self.mode == "on" else (NEVER, NEVER)


def _break_even(op: ShardedLinears, seconds: _Seconds) -> int:
    """The tokens from which fusing pays. It depends on whole shapes, so all ranks agree.

    Fusing saves the time that the other ranks' rows travel. It costs a kernel call for each rank in
    place of one, and each call decodes the weights again.
    """
    ranks, formats = op.tp_group.size, [site.whole_format for site in op.sites]
    weights = sum(format.rows * format.cols for format in formats) / ranks
    cost = (ranks - 1) * (seconds.per_kernel_call + weights * seconds.per_decoded_weight)
    width = formats[0].cols if op.is_column else formats[0].rows
    return math.ceil(cost / (4 * max(width, 1) * seconds.per_byte * (ranks - 1) / ranks))
