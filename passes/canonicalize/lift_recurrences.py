"""Give each recurrent op of a trace its own node, and clear away the views around it.

Convolutions are written for `[rows, channels, length]`, and our ops take channels last, as linears
do. Models also cut off the last tokens of a scan for their cache: in training, none.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.canonicalize.causal_convs import lift_causal_conv, swap
from lorapass.passes.ir.dims import permutation_of
from lorapass.passes.ir.edit import call, erase_unused, item, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.pattern import switches_mode
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.recurrent.calls import op_for, with_gaps

_SWAPPED = (0, 2, 1)


@dataclass(frozen=True)
class LiftRecurrences:
    """Replaces the custom op that Dynamo records for our calls, and each causal `conv1d`."""

    name = "lift-recurrences"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if op_name(node) == "recurrence":
                _lift(program, node)
            elif node.target is torch.conv1d:
                lift_causal_conv(program, node)
        if not any(has_trait(node, Trait.RECURRENT) for node in program.nodes):
            return
        for node in program.nodes:
            if not node._erased and _is_never_written(node) and program.output not in node.users:
                _simplify(node)
        erase_unused(program)


def _lift(program: Program, node: fx.Node) -> None:
    traced, target = operands(node), program.target
    op = op_for(traced.kind, traced.settings, target.kernel, target.compute_dtype)
    arguments = with_gaps(traced.given, traced.is_given)
    if op.returns_state:
        return replace(node, call(node, op, arguments, value_of(node)))
    lifted = call(node, op, arguments, value_of(node)[0])
    for result in list(node.users):
        replace(result, lifted)
    program.graph.erase_node(node)


def _is_never_written(node: fx.Node) -> bool:
    return not any(each.mutated for n in (node, *node.all_input_nodes) for each in types_in(n))


def _simplify(node: fx.Node) -> None:
    sources = tensor_inputs(node)
    if not sources or not all(map(is_tensor, sources)):
        return
    if op_name(node) == "cat" and len(operands(node).parts) == 1:
        replace(node, call(node, "contiguous", sources, type_of(node)))
    elif node.target in (torch.tensor_split, "tensor_split"):
        _drop_if_idle(node, sources[0])
    elif has_trait(node, Trait.SLICE) and not is_tensor(node) and _is_swap(sources[0]):
        _split_before_swap(node)
    elif _is_swap(node):
        _cancel_swaps(node, sources[0])
    elif has_trait(node, Trait.POINTWISE) and all(map(_is_swap, sources)):
        replace(node, swap(node, _before_swaps(node, _swapped(type_of(node)))))


def _cancel_swaps(outer: fx.Node, inner: fx.Node) -> None:
    """Two swaps, with nothing between them, or a copy, or a product with a matrix from the left."""
    sources, result = tensor_inputs(inner), type_of(outer)
    if _is_swap(inner):
        return replace(outer, _unswapped(inner))
    is_alone = len(inner.users) == 1 and not switches_mode(inner, outer)
    if not (is_alone and sources and _is_swap(sources[-1]) and _is_never_written(inner)):
        return
    x = _unswapped(sources[-1])
    if op_name(inner) == "contiguous":
        replace(outer, call(outer, "contiguous", (x,), result))
    elif op_name(inner) == "matmul" and type_of(sources[0]).ndim == 2:
        replace(outer, call(outer, F.linear, (x, sources[0]), result))
        inner.graph.erase_node(inner)


def _drop_if_idle(split: fx.Node, whole: fx.Node) -> None:
    """Erase a split of which only a part that has everything is read."""
    parts, shape = list(split.users), type_of(whole).shape
    if not _are_items(parts) or switches_mode(whole, split):
        return
    if all(type_of(part).shape == shape for part in parts if part.users):
        for part in parts:
            replace(part, whole)
        split.graph.erase_node(split)


def _split_before_swap(split: fx.Node) -> None:
    parts, dim, types = list(split.users), operands(split).dim, value_of(split)
    if _are_items(parts) and type(dim) is int and types[0].ndim == len(_SWAPPED):
        unswapped = _before_swaps(split, tuple(map(_swapped, types)))
        operands(unswapped).dim = _SWAPPED[dim]
        for part in parts:
            replace(part, swap(part, item(part, unswapped, operands(part).index)))


def _are_items(nodes: list[fx.Node]) -> bool:
    return all(is_tensor(node) and has_trait(node, Trait.INDEX) for node in nodes)


def _is_swap(node: fx.Node) -> bool:
    """Whether it exchanges the last two of three dims, in the gradient mode of its source."""
    swaps = has_trait(node, Trait.PERMUTE) and tuple(permutation_of(node) or ()) == _SWAPPED
    return swaps and not switches_mode(_unswapped(node), node)


def _unswapped(node: fx.Node) -> fx.Node:
    return tensor_inputs(node)[0]


def _swapped(tensor_type: TensorType) -> TensorType:
    return tensor_type.but(shape=tuple(tensor_type.shape[dim] for dim in _SWAPPED))


def _before_swaps(node: Any, value: Any) -> fx.Node:
    """The same call, on what its operands were before they were swapped."""
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda each: _unswapped(each) if is_tensor(each) else each
    )
    return call(node, node.target, args, value, kwargs)
