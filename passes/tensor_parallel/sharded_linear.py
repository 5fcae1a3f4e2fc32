"""Let whole values into a region that each rank computes on its own shard."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.builder import GraphBuilder
from lorapass.runtime.core.sharding import TpGroup
from lorapass.runtime.lowering.linears import copy_to_region


def entered(before: fx.Node, tp_group: TpGroup, values: Sequence[Any]) -> list[Any]:
    """The values as local ones: behind a `CopyToRegion`, unless they have no gradient."""
    return copy_to_region(GraphBuilder(before), tp_group, values)
