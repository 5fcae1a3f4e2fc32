"""Sum the gradients of all adapters in one all-reduce."""

from dataclasses import dataclass
from typing import Any

from lorapass.passes.ir.edit import after, call, item, replace
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.runtime.ops.collectives import CopyToRegion


@dataclass(frozen=True)
class BucketGradients:
    """One `CopyToRegion` at the top of the graph stands for all that take parameters."""

    name = "bucket-gradients"

    def apply(self, program: Program) -> None:
        enters: list[Any] = [
            node
            for node in program.nodes
            if isinstance(node.target, CopyToRegion)
            and all(type_of(a).is_parameter for a in node.args)
        ]
        if not enters:
            return
        parameters = list(dict.fromkeys(value for node in enters for value in node.args))
        top = after(parameters[0])
        kinds = tuple(type_of(parameter).but() for parameter in parameters)
        bucket = call(top, enters[0].target, parameters, kinds)
        items = {value: item(top, bucket, index) for index, value in enumerate(parameters)}
        for node in (bucket, *items.values()):
            node.meta.pop("recompute", None)
        for node in enters:
            for user in list(node.users):
                replace(user, items[node.args[user.args[1]]])
            program.graph.erase_node(node)
