"""The verifier's check of layouts: follow which values are whole, local or token shards."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, subgraph_of
from lorapass.passes.ir.rules import Calls
from lorapass.passes.ir.values import needs_gradient, tensor_inputs, tuple_item
from lorapass.runtime.core.op import declaration_of
from lorapass.runtime.core.rules import Layout
from lorapass.runtime.core.traits import Trait


class LayoutError(Exception):
    """A collective is missing at `node`: a value or a gradient would be only one rank's part."""

    def __init__(self, node: fx.Node, fault: str) -> None:
        super().__init__(fault)
        self.node = node


def check_layouts(graph: fx.Graph) -> None:
    """Raise `LayoutError` unless a graph with whole inputs is sound, and its results are whole."""
    if any(map(may_be_parallel, graph.nodes)):
        layouts, output = _layouts(graph, []), graph.output_node()
        _require(output, dict.fromkeys(output.all_input_nodes, Layout.WHOLE), layouts)


def result_layouts(graph: fx.Graph, inputs: Sequence[Layout]) -> Any:
    """The layouts of what a graph returns, nested as that is. Raises `LayoutError`.

    `inputs` are the layouts of its first inputs. The others are whole.
    """
    return fx.map_arg(graph.output_node().args[0], _layouts(graph, inputs).__getitem__)


def may_be_parallel(node: fx.Node) -> bool:
    """Whether its op may divide values among ranks. A graph without such a node is sound."""
    is_sharded = getattr(node.target, "sharding", None) is not None
    return is_sharded or has_trait(node, Trait.COLLECTIVE | Trait.REGION)


def _layouts(graph: fx.Graph, inputs: Sequence[Layout]) -> dict[fx.Node, Any]:
    """Each node's layout. That of a region is a tuple, as its results may differ."""
    layouts = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    calls = Calls()
    for node in graph.nodes:
        if node not in layouts and node.op != "output":
            layouts[node] = _layout_of(node, layouts, calls)
    return layouts


def _layout_of(node: fx.Node, layouts: Mapping[fx.Node, Any], calls: Calls) -> Any:
    if (body := subgraph_of(node)) is not None:
        return result_layouts(body.graph, [layouts[source] for source in operands(node).inputs])
    if (item := tuple_item(node)) and isinstance(layouts[item[0]], tuple):
        return layouts[item[0]][item[1]]
    op = declaration_of(node.target)
    if op is None or (rule := op.layouts(calls.call_of(node))) is None:
        return _layout_from_operands(node, layouts)
    required = {calls.node_of(value): layout for value, layout in rule.required.items()}
    _require(node, required, layouts)
    return rule.result


def _layout_from_operands(node: fx.Node, layouts: Mapping[fx.Node, Any]) -> Layout:
    sources = tensor_inputs(node)
    found = {layouts[source] for source in sources}
    if {Layout.LOCAL, Layout.TOKEN_SHARD} <= found:
        raise LayoutError(node, "it mixes local features with a token shard")
    divided = Layout.LOCAL, Layout.TOKEN_SHARD, Layout.ENTERED
    layout = next((each for each in divided if each in found), Layout.WHOLE)
    if layout != Layout.WHOLE and needs_gradient(node):
        for source in sources:
            if layouts[source] == Layout.WHOLE and needs_gradient(source):
                raise LayoutError(node, f"the gradient of {source.name} is never summed over ranks")
    return layout


def _require(
    node: fx.Node, required: Mapping[fx.Node, Layout], layouts: Mapping[fx.Node, Any]
) -> None:
    for source, allowed in required.items():
        if layouts[source] not in allowed:
            raise LayoutError(node, f"{source.name} is {layouts[source]}, but must be {allowed}")
