"""The collectives that a node of a rewritten graph makes, by its op's traffic rule."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait, subgraph_of
from lorapass.passes.ir.rules import Calls
from lorapass.passes.ir.values import tensor_inputs, tuple_item
from lorapass.runtime.core.op import Op, declaration_of
from lorapass.runtime.core.rules import Collective
from lorapass.runtime.core.traits import Trait


def collectives_of_node(node: fx.Node, names: Mapping[fx.Node, str]) -> Iterator[Collective]:
    """Its collectives in forward and in backward. `names` has the weights' names."""
    if has_trait(node, Trait.REGION) and (body := subgraph_of(node)) is not None:
        inputs = zip(body.graph.find_nodes(op="placeholder"), operands(node).inputs, strict=True)
        inner_names = {inner: names[outer] for inner, outer in inputs if outer in names}
        for inner in body.graph.nodes:
            yield from collectives_of_node(inner, inner_names)
    elif (op := declaration_of(node.target)) is not None and _has_traffic_rule(op):
        for each in op.collectives(Calls(names).call_of(node)):
            yield each if each.name else each._replace(name=_linear_before(node, names))


def _has_traffic_rule(op: Op) -> bool:
    return getattr(op.collectives, "__func__", None) is not Op.collectives


def _linear_before(node: fx.Node, names: Mapping[fx.Node, str]) -> str:
    """The name of the nearest linear that the node's first operand comes from."""
    source: Any = node
    while sources := tensor_inputs(source):
        if (item := tuple_item(source)) and has_trait(item[0], Trait.LINEAR):
            weight: Any = sites_of(item[0])[item[1]][1].weight
            return names.get(weight, node.name)
        source = sources[0]
    return node.name
