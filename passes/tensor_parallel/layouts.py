"""For the verifier: follow which values are whole, local or token shards."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import tensor_inputs, types_in
from lorapass.runtime.core.op import Op
from lorapass.runtime.ops.collectives import (
    CopyToRegion,
    GatherFeatures,
    GatherTokens,
    ReduceFromRegion,
    SplitTokens,
    TakeShard,
)
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.loss.head_loss import HeadLoss
from lorapass.runtime.ops.loss.lazy_logits import Deferred
from lorapass.runtime.ops.recompute import Recomputed
from lorapass.runtime.ops.sharded.linear import ShardedLinears

WHOLE, LOCAL, TOKENS = "whole", "local", "a token shard"
# A whole value whose gradient an `CopyToRegion` will sum.
ENTERED = "entered"

_CONVERSIONS: dict[type, tuple[str, str]] = {
    CopyToRegion: (WHOLE, ENTERED),
    GatherFeatures: (LOCAL, WHOLE),
    ReduceFromRegion: (LOCAL, WHOLE),
    SplitTokens: (WHOLE, TOKENS),
    GatherTokens: (TOKENS, WHOLE),
}


class LayoutError(Exception):
    def __init__(self, node: fx.Node, fault: str) -> None:
        super().__init__(fault)
        self.node = node


def check_layouts(graph: fx.Graph) -> None:
    """Raise where a collective is missing: a value or a gradient would be only one rank's part."""
    if not any(isinstance(node.target, Op) and _is_parallel(node.target) for node in graph.nodes):
        return
    layouts = _layouts(graph, [])
    (output,) = graph.find_nodes(op="output")
    _require(output, output.all_input_nodes, layouts, WHOLE)


def _is_parallel(op: Op) -> bool:
    return type(op) in _CONVERSIONS or isinstance(op, ShardedLinears | TakeShard | Recomputed)


def _layouts(graph: fx.Graph, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
    layouts: dict[fx.Node, Any] = dict(
        zip(graph.find_nodes(op="placeholder"), inputs, strict=False)
    )
    for node in graph.nodes:
        if node not in layouts and node.op != "output":
            layouts[node] = _layout_of(node, layouts)
    return layouts


def _layout_of(node: Any, layouts: dict[fx.Node, Any]) -> Any:
    op, sources = node.target, tensor_inputs(node)
    if type(op) in _CONVERSIONS:
        _require(node, sources, layouts, _CONVERSIONS[type(op)][0])
        return _CONVERSIONS[type(op)][1]
    if isinstance(op, ShardedLinears):
        outside = TOKENS if op.splits_tokens else WHOLE
        _require(node, node.args[:1], layouts, outside if op.is_column else LOCAL)
        _require(node, list(_adapters(node.args[1])), layouts, ENTERED)
        return LOCAL if op.is_column else outside
    if isinstance(op, LoraExperts) and op.site.sharding is not None:
        entered = ENTERED if _is_trained(node.args[0]) else WHOLE
        _require(node, node.args[:1], layouts, LOCAL if op.is_row else entered)
        weights = [w for w in [Routing(*node.args[3]).weights] if w is not None and _is_trained(w)]
        _require(node, [*_adapters(node.args[1]), *weights], layouts, ENTERED)
        return LOCAL
    if isinstance(op, HeadLoss):
        _require(node, node.args[:1], layouts, WHOLE)
        _require(
            node, list(_adapters([node.args[1]])), layouts, ENTERED if op.site.sharding else WHOLE
        )
        return WHOLE
    if isinstance(op, Deferred | Recomputed):
        is_lazy = isinstance(op, Deferred)
        body = node.target.compute.graph if is_lazy else node.target.body.graph
        inner = _layouts(body, [layouts[n] for n in (node.args[0] if is_lazy else node.args)])
        (output,) = body.find_nodes(op="output")
        return fx.map_arg(output.args[0], inner.__getitem__)
    if op_name(node) == "getitem" and isinstance(layouts.get(node.args[0]), tuple):
        return layouts[node.args[0]][node.args[1]]
    return _layout_of_plain_op(node, layouts)


def _layout_of_plain_op(node: fx.Node, layouts: dict[fx.Node, Any]) -> str:
    sources = tensor_inputs(node)
    found = {layouts[source] for source in sources}
    if isinstance(node.target, TakeShard):
        found.add(LOCAL)
    if {LOCAL, TOKENS} <= found:
        raise LayoutError(node, "it mixes local features with a token shard")
    layout = next((each for each in (LOCAL, TOKENS, ENTERED) if each in found), WHOLE)
    if layout != WHOLE and _is_trained(node):
        for source in sources:
            if layouts[source] == WHOLE and _is_trained(source):
                raise LayoutError(node, f"the gradient of {source.name} is never summed over ranks")
    return layout


def _is_trained(node: fx.Node) -> bool:
    return any(tensor_type.requires_grad for tensor_type in types_in(node))


def _adapters(operands: Sequence[Sequence[Any]]) -> Iterator[fx.Node]:
    return (t for site in operands for t in site[2:4] if t is not None and _is_trained(t))


def _require(
    node: fx.Node, sources: Sequence[fx.Node], layouts: dict[fx.Node, Any], wanted: str
) -> None:
    for source in sources:
        if layouts[source] != wanted:
            raise LayoutError(node, f"{source.name} is {layouts[source]}, but must be {wanted}")
