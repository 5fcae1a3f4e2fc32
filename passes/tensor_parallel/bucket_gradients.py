"""Sum the gradients of all adapters in one all-reduce."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.edit import after, insert, item, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.runtime.ops.collectives import CopyToRegion


def is_bucket(node: fx.Node) -> bool:
    """Whether it sums only gradients of parameters. After this pass, one node does."""
    is_copy = isinstance(node.target, CopyToRegion)
    return is_copy and all(type_of(value).is_parameter for value in operands(node).values)


@dataclass(frozen=True)
class BucketGradients:
    """One `CopyToRegion` at the top of the graph stands for all that take parameters."""

    name = "bucket-gradients"

    def apply(self, program: Program) -> None:
        copies: list[Any] = list(filter(is_bucket, program.nodes))
        if not copies:
            return
        parameters = list(
            dict.fromkeys(value for node in copies for value in operands(node).values)
        )
        top = after(parameters[0])
        bucket = insert(top, copies[0].target, *parameters)
        items = {value: item(top, bucket, index) for index, value in enumerate(parameters)}
        for node in (bucket, *items.values()):
            node.meta.pop("recompute", None)
        for node in copies:
            for user in list(node.users):
                replace(user, items[operands(node).values[operands(user).index]])
            program.graph.erase_node(node)
