"""Join the output head with the cross-entropy that reads it."""

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.conventions import IGNORED_LABEL
from lorapass.passes.ir.edit import call, erase_unused, extract, replace
from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import tensor_inputs, type_of, types_in
from lorapass.passes.pattern import ANY, capture, one_of, op, switches_mode, through
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import GatherFeatures
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.loss.head_loss import HeadLoss, LogitMap, token_numbers
from lorapass.runtime.ops.loss.lazy_logits import Deferred
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.rowwise import Rowwise

# The key in `meta` under which a fused loss and its lazy logits have the same name.
HEAD = "head"

# The steps that may stand between the head and the loss.
_INDEX = op("getitem", ANY, capture("index"))
_MOVE = op(Trait.RESHAPE | Trait.PERMUTE, ...) | _INDEX
_COPY = op(Trait.CAST, ...) | op({"contiguous", "clone"}, ...) | op(GatherFeatures, ...)
_SCALING, _CAP = op({"mul", "div"}, ...), op("tanh", ...)
_STEP = (_MOVE | _COPY | _SCALING | _CAP).where(lambda node: len(tensor_inputs(node)) == 1)
_LOSS = op(Trait.LOSS, ..., x=through(_STEP, capture("source"), "path"))

_NUMBER = ANY.where(lambda value: isinstance(value, int | float))
_BY_CONSTANT = one_of(
    op("mul", ANY, _NUMBER.where(bool).named("factor")),
    op("mul", _NUMBER.named("factor"), ANY),
    ANY / _NUMBER.where(bool).named("divisor"),
)


class _UnfusableError(Exception):
    """A loss must stay as it is. The message says why."""


@dataclass(frozen=True)
class _LogitPath:
    """A head and the way of its logits to the loss.

    `path` has the nodes between the two, and `class_dims` the dim in which each has the classes.
    """

    head: Any
    path: list[fx.Node]
    class_dims: list[int]
    logit_map: LogitMap


@dataclass(frozen=True)
class FuseLoss:
    """Makes one op of a head and its loss, which never forms all the logits.

    Logits that the graph also returns become lazy: they are computed if someone reads them.
    """

    name = "fuse-loss"

    def apply(self, program: Program) -> None:
        # Where labels are scored, the model's own loss goes unread.
        erase_unused(program, also=lambda node: has_trait(node, Trait.LOSS))
        for node in program.nodes:
            if match := _LOSS.match(node):
                try:
                    logits = _checked_path(program, node, match.source, list(match.path))
                except _UnfusableError as error:
                    cost = "the logits are formed whole, in memory for all tokens and classes"
                    program.skip("cross_entropy", self, f"{cost}: {error}")
                else:
                    _defer_returned_logits(program, node, logits)
                    _fuse(program, node, logits)


def _checked_path(
    program: Program, loss: fx.Node, head: fx.Node, path: list[fx.Node]
) -> _LogitPath:
    if op_name(loss) == "cross_entropy":
        _check_options(loss)
    _check_head(head)
    if op_name(loss) == "nll_loss":
        raise _UnfusableError("nll_loss takes them without a softmax")
    for node, follower in zip(path, [*path[1:], loss], strict=True):
        if type_of(node).mutated:
            raise _UnfusableError("they are changed in place")
        if not type_of(node).dtype.is_floating_point:
            raise _UnfusableError("they are rounded to integers")
        if readers := set(node.users) - {follower, program.output}:
            raise _UnfusableError(f"{min(readers).name} reads them too")
    if sum(program.output in node.users for node in path) > 1:
        raise _UnfusableError("they are returned in two forms")
    if switches_mode(head, loss):
        raise _UnfusableError("the gradient or autocast mode changes before the loss")
    if not Sizes(program).can_build(tuple(type_of(node).shape for node in path)):
        raise _UnfusableError("their shape depends on data")
    class_dims = [type_of(path[0]).ndim - 1]
    for node in path[1:]:
        class_dims.append(_class_dim_after(node, class_dims[-1]))
    if class_dims[-1] != 1:
        raise _UnfusableError("the head's outputs are not the loss's classes")
    return _LogitPath(head, path, class_dims, _logit_map(path))


def _check_options(loss: fx.Node) -> None:
    options = operands(loss)
    for name in ("weight", "size_average", "reduce"):
        if getattr(options, name) is not None:
            raise _UnfusableError(f"the loss sets {name}")
    if options.label_smoothing != 0:
        raise _UnfusableError("the loss smooths labels")
    if type_of(options.labels).dtype.is_floating_point:
        raise _UnfusableError("the targets are probabilities")
    if not isinstance(options.ignore_index, int):
        raise _UnfusableError("ignore_index is not a constant")


def _check_head(head: fx.Node) -> None:
    if not isinstance(head.target, LoraLinears):
        source = op_name(head) or "another graph"
        raise _UnfusableError(f"they come from {source}, not straight from a linear")
    site, *siblings = head.target.sites
    if siblings or not isinstance(site.format, Dense | Rowwise):
        raise _UnfusableError("the linear before the loss is no head whose rows can be read apart")
    if site.sharding and not site.sharding.partitions_outputs:
        raise _UnfusableError("the head is not divided by class")
    if any(each.mutated for source in head.all_input_nodes for each in types_in(source)):
        raise _UnfusableError("the head's input is changed in place, or its bias is")


def _class_dim_after(node: fx.Node, dim: int) -> int:
    """Where the classes are after `node`, which must keep each token's logits together."""
    if not _MOVE.match(node):
        return dim
    before, after = type_of(operands(node).x).shape, type_of(node).shape
    if has_trait(node, Trait.PERMUTE) and before.count(before[dim]) == 1:
        return after.index(before[dim])
    stays_last = dim == len(before) - 1 and after[-1:] == before[-1:]
    if stays_last and (has_trait(node, Trait.RESHAPE) or _indexes_tokens_only(node, len(before))):
        return len(after) - 1
    raise _UnfusableError(f"{node.name} rearranges the classes")


def _indexes_tokens_only(node: fx.Node, ndim: int) -> bool:
    if (match := _INDEX.match(node)) is None:
        return False
    index = match.index if isinstance(match.index, tuple) else (match.index,)
    if any(isinstance(entry, list) for entry in index):
        return False
    return index[-1] == slice(None) or (Ellipsis not in index and len(index) < ndim)


def _logit_map(path: list[fx.Node]) -> LogitMap:
    """The scalings and the soft cap on the path, as one function of the logits."""
    result = LogitMap()
    for node in path:
        if _CAP.match(node):
            if result.cap is not None:
                raise _UnfusableError("they are capped twice")
            result = LogitMap(result.inner, 1.0)
        elif _SCALING.match(node):
            factor = _constant_factor(node)
            field = "inner" if result.cap is None else "cap"
            result = dataclasses.replace(result, **{field: getattr(result, field) * factor})
    return result


def _constant_factor(node: fx.Node) -> float:
    if match := _BY_CONSTANT.match(node):
        return match.get("factor", 1) / match.get("divisor", 1)
    raise _UnfusableError(f"{node.name} is no scaling by a constant")


def _defer_returned_logits(program: Program, loss: fx.Node, logits: _LogitPath) -> None:
    """Return lazy logits in the place of those on the path."""
    ((_, parts),), path = sites_of(logits.head), logits.path
    # Another library merges its adapter into the weight itself.
    is_mergeable = parts.a is not None and parts.weight not in program.names
    for index, node in enumerate(path, start=1):
        if program.output in node.users:
            head, inputs = extract(program, [logits.head, *path[:index]], node)
            rest, (_, *loss_inputs) = extract(program, [*path[index:], loss], loss, [node])
            result = type_of(node)
            arguments = (inputs, Sizes(program).build(result.shape), result.dtype, loss_inputs)
            lazy = call(loss, Deferred(head, rest, is_mergeable), arguments, result)
            lazy.meta[HEAD] = logits.head.name
            program.output.replace_input_with(node, lazy)


def _fuse(program: Program, loss: fx.Node, logits: _LogitPath) -> None:
    head, options = logits.head, operands(loss)
    ((site, parts),) = sites_of(head)
    fused_op = HeadLoss(site, head.target.compute_dtype, logits.logit_map, *_results_of(loss))
    tokens = _follow_tokens(program, loss, logits)
    arguments = (operands(head).x, tuple(parts), tokens, options.labels, type_of(loss).dtype)
    fused = call(loss, fused_op, arguments, type_of(loss))
    fused.meta[HEAD] = head.name
    replace(loss, fused)
    erase_unused(program, also=lambda node: node is head)


def _results_of(loss: fx.Node) -> tuple[int, str, tuple[str, ...]]:
    """The label that it ignores, its reduction, and the statistics that it gives too."""
    options = operands(loss)
    if op_name(loss) == "cross_entropy":
        return options.ignore_index, options.reduction, ()
    return IGNORED_LABEL, "none", tuple(options.statistics.split())


def _follow_tokens(program: Program, loss: fx.Node, logits: _LogitPath) -> fx.Node:
    """Move token numbers as the path moves logits, with one class in place of all."""
    sizes, tokens = Sizes(program), None
    for node, dim in zip(logits.path, logits.class_dims, strict=True):
        shape = type_of(node).shape
        tensor_type = TensorType((*shape[:dim], 1, *shape[dim + 1 :]), torch.int64)
        if tokens is None:
            tokens = call(loss, token_numbers, (operands(logits.head).x,), tensor_type)
        elif has_trait(node, Trait.RESHAPE):
            tokens = call(loss, "reshape", (tokens, sizes.build(tensor_type.shape)), tensor_type)
        elif _MOVE.match(node):
            tokens = call(loss, node.target, (tokens, *node.args[1:]), tensor_type, node.kwargs)
    labels = type_of(operands(loss).labels)
    return call(loss, operator.getitem, (tokens, (slice(None), 0)), labels.but(dtype=torch.int64))
