"""The ops at a graph's end that read only some tokens, and know early which: losses and poolers."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass
from lorapass.passes.ir.dims import WHOLE_DIM
from lorapass.passes.ir.edit import call, erase_unused, insert, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.padding.early import is_early
from lorapass.passes.padding.tokenwise import salts_of
from lorapass.passes.pattern import ANY, capture, op, through
from lorapass.runtime.core.tensor_type import Shape, TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.choose_tokens import picked_tokens
from lorapass.runtime.ops.loss.head_loss import token_numbers

_REGROUPED = op(Trait.RESHAPE, ...) | op("contiguous", ...)
_PART = through(_REGROUPED, op("getitem", capture("whole", is_tensor), ANY).named("part"))


class End(NamedTuple):
    """An op that reads the rows `tokens` of its `x`, but for those whose label is `ignored`."""

    op: Any
    tokens: fx.Node
    labels: fx.Node | None = None
    ignored: int = 0

    @property
    def total(self) -> Any:
        return type_of(operands(self.op).x).rows


def find_ends(program: Program) -> list[End]:
    """The fused losses, or in a classifier the ops that pick a token of each row.

    Their tokens are numbered from the inputs' sizes, so as not to wait for the last layer.
    """
    sizes, nodes = Sizes(program), program.nodes
    mixers = [node for node in nodes if has_trait(node, Trait.ATTENTION | Trait.RECURRENT)]
    losses: list[Any] = [node for node in nodes if has_trait(node, Trait.FUSED_LOSS)]
    for loss in losses:
        _absorb_slice(loss, sizes)
    poolers = [n for n in nodes[nodes.index(mixers[-1]) :] if _pools(n, sizes)] if mixers else []
    if not losses and not poolers:
        return []
    for node in program.graph.find_nodes(op="call_function", target=token_numbers):
        replace(node, numbers(node, type_of(node).shape, sizes))
    erase_unused(program)
    poolers = [node for node in poolers if node.users]
    if poolers and not any(type_of(operands(loss).x).ndim > 2 for loss in losses):
        ends = [End(node, _picked_by(node, sizes)) for node in poolers]
    else:
        given = ((loss, operands(loss)) for loss in losses)
        ends = [End(loss, its.tokens, its.labels, loss.target.ignore_index) for loss, its in given]
    return [end for end in ends if end.total == ends[-1].total]


def numbers(before: fx.Node, shape: Shape, sizes: Sizes) -> fx.Node:
    """Insert a host tensor of this shape that counts its elements."""
    flat_type = TensorType((math.prod(shape),), torch.int64)
    on_host = {"device": torch.device("cpu")}
    flat = call(before, torch.arange, sizes.build(flat_type.shape), flat_type, on_host)
    return call(before, "view", (flat, sizes.build(shape)), flat_type.but(shape=shape))


def _pools(node: Any, sizes: Sizes) -> bool:
    """Whether it is like `x[:, 0]` or `x[rows, last]`, of `[rows, length, features]` that train."""
    if op_name(node) != "getitem" or not is_tensor(node) or type_of(node).ndim != 2:
        return False
    x = operands(node).x
    is_stream = is_tensor(x) and type_of(x).ndim == 3 and type_of(x).requires_grad
    return is_stream and _takes_tokens(node, sizes)


def _takes_tokens(node: Any, sizes: Sizes) -> bool:
    """Whether an index leaves the features whole, and the batch alone decides it."""
    x, index = type_of(operands(node).x), operands(node).index
    entries = list(index) if isinstance(index, tuple) else [index]
    if len(entries) >= x.ndim or Ellipsis in entries:
        keeps_features = entries[-1] == WHOLE_DIM
    else:
        keeps_features = not any(is_tensor(e) and type_of(e).dtype == torch.bool for e in entries)
    is_known = sizes.can_build((x.shape, type_of(node).shape))
    return keeps_features and is_known and not x.mutated and is_early(index)


def _picked_by(node: Any, sizes: Sizes, before: fx.Node | None = None) -> fx.Node:
    """Insert the numbers of the tokens that an index takes."""
    leading = sizes.build(type_of(operands(node).x).shape[:-1])
    picked = TensorType((*type_of(node).shape[:-1], 1), torch.int64)
    return call(before or node, picked_tokens, (leading, operands(node).index), picked)


def _absorb_slice(loss: Any, sizes: Sizes) -> None:
    """Let a head that reads a slice, such as `x[:, :-1]`, pick its tokens from the whole."""
    x, found = type_of(operands(loss).x), _PART.match(operands(loss).x)
    if not found or salts_of(loss) or type_of(found.whole).shape == type_of(found.part).shape:
        return
    is_slice = not any(map(is_tensor, found.part.all_input_nodes[1:]))
    if (
        is_slice
        and type_of(found.part).shape[-1] == x.shape[-1]
        and _takes_tokens(found.part, sizes)
        and all(map(can_bypass, found.steps))
    ):
        picked = insert(loss, torch.flatten, _picked_by(found.part, sizes, before=loss))
        tokens = operands(loss).tokens
        operands(loss).tokens = call(loss, operator.getitem, (picked, tokens), type_of(tokens))
        operands(loss).x = found.whole
