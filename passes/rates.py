"""The nominal speeds on which every cost model stands.

`fuse-collectives`, the choice of stages and the estimates of `inspect` all read these. They are
constants, and never measured, so that all ranks and all hosts decide alike.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Link:
    """A connection between ranks: the bytes that one sends in a second, and a message's latency."""

    name: str
    bandwidth: float
    latency: float


SHARED_MEMORY = Link("shared-memory", 4e9, 100e-6)
LOOPBACK = Link("loopback", 0.5e9, 500e-6)

# The shares of a processor's peak that linears and attention reach, and that copies reach of a
# memory's or a link's.
LINEAR_EFFICIENCY, ATTENTION_EFFICIENCY, COPY_EFFICIENCY = 0.6, 0.4, 0.75
# What one CPU core does in a second: the bytes that it moves, and the weights that it decodes.
CORE_BANDWIDTH, CORE_WEIGHTS = 8e9, 4e9
# The seconds that any op takes, however small.
CPU_CALL_SECONDS, GPU_CALL_SECONDS = 150e-6, 20e-6
# The pointwise work on each feature of a linear's result, as multiply-adds of the linear.
POINTWISE_PER_FEATURE = 48


class TypicalRank(NamedTuple):
    """What passes assume of a rank, as they know only the type of its device.

    Attributes:
        chunk_seconds: What it costs to run a linear's kernel on one more chunk of tokens.
        weights: The weights that it decodes in a second.
        link: How it reaches other ranks where they share no memory.
    """

    chunk_seconds: float
    weights: float
    link: Link


# Two cores, which take 0.6 of one core's time.
CPU_RANK = TypicalRank(100e-6, CORE_WEIGHTS / 0.6, LOOPBACK)
# From makers' figures, for a link between PCIe and NVLink.
GPU_RANK = TypicalRank(150e-6, 500e9, Link("nccl", 100e9, 5e-6))
