"""Put together the ops that `run_decompositions` takes apart, so that the passes find them.

The rules read a graph that has been respelt, and whose nodes have the types that export recorded.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from lorapass.capture.graph_modules.respell import IS_PURE, Call
from lorapass.passes.ir.edit import replace
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import describe_value, is_tensor, type_of
from lorapass.passes.pattern import (
    ANY,
    Match,
    Pattern,
    capture,
    op,
    switches_mode,
    through,
)

# A pattern, and a function from its match to a call for the root, or a node in its place, or None.
_Rule = tuple[Pattern, Callable[[Any], Call | fx.Node | None]]


def recompose(graph: fx.Graph, is_functional: bool) -> None:
    """Rewrite `graph` in place. Unless it `is_functional`, only its linears are put together."""
    for node in graph.nodes:
        node.meta["value"] = describe_value(node.meta.get("val"))
    for rules in (_COPIES, _LINEARS, _OTHER_OPS) if is_functional else (_LINEARS,):
        _erase_unused(graph)
        for node in list(graph.nodes):
            _rewrite(node, rules)
    _erase_unused(graph)


def _rewrite(node: fx.Node, rules: Sequence[_Rule]) -> None:
    for pattern, rewrite in rules:
        for match in pattern.matches(node):
            if switches_mode(min(match.steps), node) or (new := rewrite(match)) is None:
                continue
            if isinstance(new, fx.Node):
                replace(node, new)
            else:
                new.put_into(node)
            for step in match.steps:  # A dropout among them has been taken over.
                step.meta[IS_PURE] = True
            return


def _erase_unused(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        is_pure = node.op == "get_attr" or node.meta.get(IS_PURE)
        if not node.users and (is_pure or node.target in (operator.getitem, operator.mul)):
            graph.erase_node(node)


def _shape(node: Any) -> tuple[Any, ...] | None:
    return type_of(node).shape if is_tensor(node) else None


def _keeps_shape(node: fx.Node) -> bool:
    return _shape(node) is not None and _shape(node) == _shape(node.args[0])


def _keeps_matrices(node: fx.Node) -> bool:
    """Whether it changes only the dims before the last two."""
    before, after = _shape(node.args[0]), _shape(node)
    return bool(before and after and before[-2:] == after[-2:])


def _is_weight(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "get_attr" and len(_shape(node) or ()) == 2


def _is_computed(node: Any) -> bool:
    """Whether it is no view of an input or a buffer, which the graph may write at its end."""
    while node.op.startswith("call") and op_name(node) in _VIEWS:
        node = node.args[0]
    return node.op.startswith("call")


_VIEWS = {
    *("reshape", "expand", "transpose", "permute", "getitem", "squeeze", "unsqueeze", "split"),
    *("select", "diagonal", "unfold", "detach", "to"),
}
_X = capture("x")
_COPIES: list[_Rule] = [
    (op(("reshape", "expand"), _X, ...).where(_keeps_shape), lambda match: match.x),
    (
        op("clone", _X.where(_is_computed), ...).where(
            lambda node: all(user.op != "output" for user in node.users)
        ),
        lambda match: match.x,
    ),
]

_WEIGHT = capture("weight", _is_weight)
_TRANSPOSED = op(("t", "T", "mT"), _WEIGHT, ...) | op("transpose", _WEIGHT, ANY, ANY).where(
    lambda node: (node.args[1] - node.args[2]) % 2
)
_REPEAT = op(("expand", "reshape"), ...).where(_keeps_matrices)


def _linear(match: Match) -> Call:
    return Call(F.linear, (match.x, match.weight, match.get("bias")))


def _unflattened_linear(match: Match) -> fx.Node | None:
    """The linear on the tokens as they were before they were flattened."""
    before, flat, after = _shape(match.x), _shape(match.linear.args[0]), _shape(match.root)
    if not (before and flat and after) or before != (*after[:-1], flat[-1]):
        return None
    match.linear.update_arg(0, match.x)
    match.linear.meta["value"] = type_of(match.root)
    return match.linear


def _with_bias(match: Match) -> fx.Node | None:
    owner = match.weight.target.rpartition(".")[0]
    is_own = match.bias.target == f"{owner}.bias" and match.bias < match.linear
    if not is_own or _shape(match.bias) != type_of(match.weight).shape[:1]:
        return None
    match.linear.args = (match.x, match.weight, match.bias)
    return match.linear


def _is_vector(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "get_attr" and len(_shape(node) or ()) == 1


_BIAS = capture("bias", _is_vector)
_LINEARS: list[_Rule] = [
    (op(("mm", "matmul"), _X, _TRANSPOSED) | op("addmm", _BIAS, _X, _TRANSPOSED), _linear),
    (op("bmm", _X, through(_REPEAT, _TRANSPOSED)), _linear),
    (
        op("bmm", _X, through(_REPEAT, _WEIGHT)),
        lambda match: Call(torch.matmul, (match.x, match.weight)),
    ),
    (
        op("reshape", op("linear", op("reshape", _X, ANY), ...).used_once().named("linear"), ANY),
        _unflattened_linear,
    ),
    (op("linear", _X, _WEIGHT, bias=None).used_once().named("linear") + _BIAS, _with_bias),
]


def _constant(value: float) -> Pattern:
    return op("scalar_tensor", value, ...) | op("full_like", ANY, value, ...)


def _batched(matrices: Pattern) -> Pattern:
    """With or without a reshape between `[batch, heads]` and one dim."""
    return op("reshape", matrices, ANY).where(_keeps_matrices) | matrices


def _attention_pattern() -> Pattern:
    """As torch's reference spells it: both factors scaled, and zeros where every key is masked."""
    query = op("mul", capture("query"), capture("root_of_scale", lambda s: type(s) is float))
    key = op("mul", op("transpose", capture("key"), 2, 3), capture("root_of_scale"))
    products = _batched(op("bmm", _batched(query), _batched(key)))
    mask = op("where", capture("mask"), _constant(0), _constant(-math.inf)) | capture("mask")
    scores = (op("add", products, mask) | products).named("scores")
    is_seen = op("logical_not", op("eq", capture("scores"), -math.inf))
    is_blind = op("logical_not", op("any", is_seen, -1, True))
    weights = op("where", is_blind, _constant(0), op("softmax", scores, -1))
    weights = op("dropout", weights, capture("dropout_p"), True) | weights
    return op("reshape", op("bmm", _batched(weights), _batched(capture("value"))), ANY)


def _attention(match: Match) -> Call | None:
    shapes = [_shape(each) or () for each in (match.query, match.key, match.value, match.root)]
    if any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
        return None
    if shapes[3] != (*shapes[0][:3], shapes[2][3]):
        return None
    options = {"dropout_p": match.get("dropout_p", 0.0), "scale": match.root_of_scale**2}
    operands = (match.query, match.key, match.value, match.get("mask"))
    return Call(F.scaled_dot_product_attention, operands, options)


_IS_LABELLED = op("ne", capture("labels"), capture("ignored", lambda value: type(value) is int))
_LABEL_OR_ZERO = op("unsqueeze", op("where", _IS_LABELLED, capture("labels"), _constant(0)), 1)
_PICKED = op("squeeze", op("gather", op("log_softmax", _X, 1), 1, _LABEL_OR_ZERO), ANY)
_LOSSES = op("where", _IS_LABELLED, -_PICKED, _constant(0))


def _total(values: Pattern) -> Pattern:
    return op("sum", values, dim=ANY.where(lambda dims: dims in ([], None)))


def _cross_entropy(reduction: str) -> Callable[[Match], Call]:
    def rewrite(match: Match) -> Call:
        options = {"ignore_index": match.ignored, "reduction": reduction}
        return Call(F.cross_entropy, (match.x, match.labels), options)

    return rewrite


def _loss_with(reduction: str) -> Pattern:
    labels, ignored = capture("labels"), capture("ignored")
    return op("cross_entropy", _X, labels, ignore_index=ignored, reduction=reduction)


def _from_first_result(function: Callable[..., Any]) -> Callable[[Match], Call | None]:
    def rewrite(match: Match) -> Call | None:
        if len(match.call.users) > 1:
            return None
        match.call.meta[IS_PURE] = True
        return Call(function, match.call.args)

    return rewrite


def _batch_norm(match: Match) -> Call | None:
    """In training, with the running statistics updated in place again."""
    others = [user for user in match.call.users if user is not match.root]
    writes = [write for other in others for write in other.users]
    statistics = set(match.call.args[3:5])
    if any(op_name(write) != "copy_" or write.users for write in writes):
        return None
    if {write.args[0] for write in writes} != statistics:
        return None
    for write in writes:
        write.graph.erase_node(write)
    return Call(torch.batch_norm, (*match.call.args, True))


def _first_result_of(*targets: Any) -> Pattern:
    call = capture("call", lambda node: getattr(node, "target", None) in targets)
    return op("getitem", call, 0)


_aten = torch.ops.aten
_OTHER_OPS: list[_Rule] = [
    (_X * op("sigmoid", _X), lambda match: Call(F.silu, (match.x,))),
    (_first_result_of(torch.native_layer_norm), _from_first_result(F.layer_norm)),
    (_first_result_of(torch.native_dropout), _from_first_result(F.dropout)),
    (_first_result_of(_aten._native_batch_norm_legit_functional.default), _batch_norm),
    (_attention_pattern(), _attention),
    # The reference attention imitates the strides of the fused one.
    (op("permute", op("permute", _X, [2, 0, 1, 3]), [1, 2, 0, 3]), lambda match: match.x),
    (_LOSSES, _cross_entropy("none")),
    (_total(_loss_with("none")), _cross_entropy("sum")),
    (_loss_with("sum") / op("to", _total(_IS_LABELLED), ...), _cross_entropy("mean")),
]
