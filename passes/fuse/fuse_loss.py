"""Join the output head with the cross-entropy that reads it."""

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, erase_unused, extract, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, MODE_SWITCHES, PERMUTES, RESHAPES, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import Operands
from lorapass.runtime.ops.loss.head_loss import HeadLoss, LogitMap, token_numbers
from lorapass.runtime.ops.loss.lazy_logits import Deferred

# The key in `meta` under which a fused loss and its lazy logits have the same name.
HEAD = "head"

_MOVES = RESHAPES | PERMUTES | {"getitem"}
_NEUTRAL = CASTS | {"contiguous", "clone", "gather_features"}
_ARITHMETIC = {"mul", "div", "tanh"}


class _UnfusableError(Exception):
    """Carries the reason."""


@dataclass(frozen=True)
class _Match:
    """`path` leads from the head's result to the loss; `class_dims` is where each has classes."""

    head: Any
    path: list[fx.Node]
    class_dims: list[int]
    logit_map: LogitMap


@dataclass(frozen=True)
class FuseLoss:
    """Logits that the graph also returns become lazy: they are computed if someone reads them."""

    name = "fuse-loss"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if op_name(node) == "cross_entropy":
                try:
                    match = _match(program, node)
                except _UnfusableError as error:
                    program.skip("cross_entropy", self, f"the logits are formed whole: {error}")
                else:
                    _defer_returned_logits(program, node, match)
                    _fuse(program, node, match)


def _match(program: Program, loss: fx.Node) -> _Match:
    _check_options(loss)
    path = [argument(loss, 0, "input")]
    while not isinstance(path[0].target, LoraLinears):
        sources = tensor_inputs(path[0])
        if op_name(path[0]) not in _MOVES | _NEUTRAL | _ARITHMETIC or len(sources) != 1:
            step = op_name(path[0]) or "another graph"
            raise _UnfusableError(f"they come from {step}, not straight from a linear")
        path.insert(0, sources[0])
    head = path.pop(0)
    _check_head(head)
    for node, follower in zip(path, [*path[1:], loss], strict=True):
        if type_of(node).mutated:
            raise _UnfusableError("they are changed in place")
        if readers := set(node.users) - {follower, program.output}:
            raise _UnfusableError(f"{min(readers).name} reads them too")
    if sum(program.output in node.users for node in path) > 1:
        raise _UnfusableError("they are returned in two forms")
    if any(op_name(n) in MODE_SWITCHES and head < n < loss for n in program.nodes):
        raise _UnfusableError("the gradient or autocast mode changes before the loss")
    if not Sizes(program).can_build(tuple(type_of(node).shape for node in path)):
        raise _UnfusableError("their shape depends on data")
    class_dims = [type_of(path[0]).ndim - 1]
    for node in path[1:]:
        class_dims.append(_class_dim_after(node, class_dims[-1]))
    if class_dims[-1] != 1:
        raise _UnfusableError("the head's outputs are not the loss's classes")
    return _Match(head, path, class_dims, _logit_map(path))


def _check_options(loss: fx.Node) -> None:
    for index, name in ((2, "weight"), (3, "size_average"), (5, "reduce")):
        if argument(loss, index, name) is not None:
            raise _UnfusableError(f"the loss sets {name}")
    if argument(loss, 7, "label_smoothing", 0.0) != 0:
        raise _UnfusableError("the loss smooths labels")
    if type_of(argument(loss, 1, "target")).dtype.is_floating_point:
        raise _UnfusableError("the targets are probabilities")
    if not isinstance(argument(loss, 4, "ignore_index", -100), int):
        raise _UnfusableError("ignore_index is not a constant")


def _check_head(head: Any) -> None:
    x, (_, *siblings), _ = head.args
    if siblings or head.target.sites[0].format.is_quantized:
        raise _UnfusableError("the linear before the loss is not an unquantized head")
    if (sharding := head.target.sites[0].sharding) and not sharding.partitions_outputs:
        raise _UnfusableError("the head is not divided by class")
    if type_of(x).mutated:
        raise _UnfusableError("the head's input is changed in place")


def _class_dim_after(node: fx.Node, dim: int) -> int:
    """Where the classes are after `node`, which must keep each token's logits together."""
    name, source = op_name(node), tensor_inputs(node)[0]
    before, after = type_of(source).shape, type_of(node).shape
    if name not in _MOVES:
        return dim
    if name in PERMUTES and before.count(before[dim]) == 1:
        return after.index(before[dim])
    stays_last = dim == len(before) - 1 and after[-1:] == before[-1:]
    if stays_last and (name in RESHAPES or _indexes_tokens_only(node, len(before))):
        return len(after) - 1
    raise _UnfusableError(f"{node.name} rearranges the classes")


def _indexes_tokens_only(node: fx.Node, ndim: int) -> bool:
    if op_name(node) != "getitem":
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if any(isinstance(entry, list) for entry in index):
        return False
    return index[-1] == slice(None) or (Ellipsis not in index and len(index) < ndim)


def _logit_map(path: list[fx.Node]) -> LogitMap:
    result = LogitMap()
    for node in path:
        name = op_name(node)
        if name == "tanh":
            if result.cap is not None:
                raise _UnfusableError("they are capped twice")
            result = LogitMap(result.inner, 1.0)
        elif name in _ARITHMETIC:
            factor = _constant_factor(node)
            field = "inner" if result.cap is None else "cap"
            result = dataclasses.replace(result, **{field: getattr(result, field) * factor})
    return result


def _constant_factor(node: fx.Node) -> float:
    if len(node.args) == 2 and not node.kwargs:
        left, right = node.args
        if isinstance(right, int | float) and right:
            return right if op_name(node) == "mul" else 1 / right
        if isinstance(left, int | float) and op_name(node) == "mul":
            return left
    raise _UnfusableError(f"{node.name} is no scaling by a constant")


def _defer_returned_logits(program: Program, loss: fx.Node, match: _Match) -> None:
    operands = Operands(*match.head.args[1][0])
    # Another library merges its adapter into the weight itself.
    is_mergeable = operands.a is not None and operands.weight not in program.names
    for index, node in enumerate(match.path, start=1):
        if program.output in node.users:
            head, inputs = extract(program, [match.head, *match.path[:index]], node)
            rest, (_, *loss_inputs) = extract(program, [*match.path[index:], loss], loss, [node])
            tensor_type = type_of(node)
            arguments = (
                inputs,
                Sizes(program).build(tensor_type.shape),
                tensor_type.dtype,
                loss_inputs,
            )
            lazy = call(loss, Deferred(head, rest, is_mergeable), arguments, tensor_type)
            lazy.meta[HEAD] = match.head.name
            program.output.replace_input_with(node, lazy)


def _fuse(program: Program, loss: fx.Node, match: _Match) -> None:
    x, (operands,), _ = match.head.args
    op = HeadLoss(
        match.head.target.sites[0],
        match.head.target.compute_dtype,
        match.logit_map,
        argument(loss, 4, "ignore_index", -100),
        argument(loss, 6, "reduction", "mean"),
    )
    tokens = _follow_tokens(program, loss, match)
    arguments = (x, operands, tokens, argument(loss, 1, "target"), type_of(loss).dtype)
    fused = call(loss, op, arguments, type_of(loss))
    fused.meta[HEAD] = match.head.name
    replace(loss, fused)
    erase_unused(program, also=lambda node: node is match.head)


def _follow_tokens(program: Program, loss: fx.Node, match: _Match) -> fx.Node:
    """Move token numbers as the path moves logits, with one class in place of all."""
    sizes, tokens = Sizes(program), None
    for node, dim in zip(match.path, match.class_dims, strict=True):
        shape = type_of(node).shape
        tensor_type = TensorType((*shape[:dim], 1, *shape[dim + 1 :]), torch.int64)
        if tokens is None:
            tokens = call(loss, token_numbers, (match.head.args[0],), tensor_type)
        elif op_name(node) in RESHAPES:
            tokens = call(loss, "reshape", (tokens, sizes.build(tensor_type.shape)), tensor_type)
        elif op_name(node) in _MOVES:
            assert is_tensor(node.args[0])
            tokens = call(loss, node.target, (tokens, *node.args[1:]), tensor_type, node.kwargs)
    labels = type_of(argument(loss, 1, "target"))
    return call(loss, operator.getitem, (tokens, (slice(None), 0)), labels.but(dtype=torch.int64))
