"""Remove what a trace holds but does not need, so that later patterns are short."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.canonicalize.custom_activations import lift_custom_activations
from lorapass.passes.canonicalize.filled_buffers import join_filled_buffers
from lorapass.passes.canonicalize.in_place import pin_copies, restore_earlier_types
from lorapass.passes.ir.edit import erase_unused
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, value_of
from lorapass.passes.pattern import ANY, Match, Pattern, capture, op, switches_mode
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.traits import Trait

_OUT_OF_PLACE: dict[str, Any] = {
    "add_": operator.add,
    "sub_": operator.sub,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "masked_fill_": torch.masked_fill,
}
_OF_TWO_TENSORS: dict[str, Any] = {"max": torch.maximum, "min": torch.minimum}


def _may_return_its_input(cast: fx.Node) -> bool:
    copies = {"copy", "memory_format"} & cast.kwargs.keys() or any(a is True for a in cast.args)
    return is_tensor(cast) and not copies


def _stays_on_its_device(match: Match) -> bool:
    return bool(match.root.meta.get("device") == match.x.meta.get("device"))


def _is_method(node: fx.Node) -> bool:
    return node.op == "call_method"


_TENSOR = ANY.where(is_tensor)
_X = _TENSOR.named("x")

# It does nothing, unless it moves `x` to another device.
SAME_DTYPE_CAST = (
    op(Trait.CAST, _X, ...)
    .where(_may_return_its_input)
    .given(lambda match: type_of(match.root).dtype == type_of(match.x).dtype)
)
_IDLE_DROPOUT = op("dropout", ..., x=_X, p=0) | op("dropout", ..., x=_X, training=False)
_SIZE_READ = op(Trait.SIZE, ...)
_SIZE_ITEM = op("getitem", ANY, capture("index", lambda index: isinstance(index, int)))
# With a tensor and a dim, these are reductions.
_MAXIMUM = op(set(_OF_TWO_TENSORS), _TENSOR, _TENSOR, ...).where(lambda node: len(node.args) == 2)
_CAST_LIKE = op({"to", "type_as"}, _X, _TENSOR, ...).where(lambda node: len(node.args) == 2)
_SHAPED_LIKE = op({"view_as", "reshape_as", "expand_as"}, _X, _TENSOR)

_PRODUCT = op({"linear", "matmul", "addmm", "bmm", "baddbmm", "grouped_mm"}, ...) | op(
    "einsum", ANY, _TENSOR, _TENSOR
)
# Its memory is shared with nothing.
_FRESH = (op(Trait.POINTWISE | Trait.EMBEDDING, ...) | _PRODUCT).named("x")
_FIRST_WRITE = (
    (op({"add_", "sub_", "mul_", "div_"}, _FRESH, ANY) | op("masked_fill_", _FRESH, ANY, ANY))
    .where(is_tensor)
    .given(lambda match: min(match.x.users) is match.root)
    # Autograd ignores a write under `no_grad`, but would stop at a new tensor.
    .given(lambda match: not switches_mode(match.x, match.root))
)
_SLICE = op("getitem", ANY, capture("index"))


@dataclass(frozen=True)
class Simplify:
    """Drops ops that return their input, reads of sizes, and in-place writes that nobody sees.

    An `autograd.Function` that is a known activation becomes torch's op for that.
    """

    name = "simplify"

    def apply(self, program: Program) -> None:
        restore_earlier_types(program)
        sizes = Sizes(program)
        rewrites: tuple[tuple[Pattern, Any], ...] = (
            (_SIZE_READ, functools.partial(_build_size, sizes)),
            (_IDLE_DROPOUT | SAME_DTYPE_CAST.given(_stays_on_its_device), lambda match: match.x),
            (_MAXIMUM, _spell_pointwise),
            (_CAST_LIKE.where(_is_method).given(_stays_on_its_device), _name_dtype),
            (_SHAPED_LIKE.where(_is_method), functools.partial(_name_shape, sizes)),
        )
        rules = [Rule(pattern, rewrite, hazard=None) for pattern, rewrite in rewrites]
        apply_rules(program, rules, self)
        erase_unused(program)
        apply_rules(program, [Rule(_FIRST_WRITE, _write_out_of_place, hazard=None)], self)
        join_filled_buffers(program)
        pin_copies(program)
        lift_custom_activations(program)


def _build_size(sizes: Sizes, match: Match) -> fx.Node | None:
    """Compute a size from the graph's inputs, so that its reader no longer needs the tensor."""
    if not sizes.can_build(value_of(match.root)):
        return None
    _substitute(match.root, sizes.build(value_of(match.root)))
    return match.root


def _substitute(node: fx.Node, size: Any) -> None:
    for user in list(node.users):
        if isinstance(size, tuple) and (item := _SIZE_ITEM.match(user)):
            _substitute(user, size[item.index])
        elif user.op != "output":
            user.args = fx.map_arg(user.args, lambda arg: size if arg is node else arg)
            user.kwargs = fx.map_arg(user.kwargs, lambda arg: size if arg is node else arg)


def _spell_pointwise(match: Match) -> fx.Node:
    """`max(x, y)` becomes `maximum(x, y)`."""
    node = match.root
    node.op, node.target = "call_function", _OF_TWO_TENSORS[op_name(node)]
    return node


def _name_dtype(match: Match) -> fx.Node:
    """`x.type_as(y)` becomes `x.to(dtype)`."""
    node = match.root
    node.target, node.args = "to", (match.x, type_of(node).dtype)
    return node


def _name_shape(sizes: Sizes, match: Match) -> fx.Node | None:
    """`x.view_as(y)` becomes `x.view(shape)`."""
    node, shape = match.root, type_of(match.root).shape
    if not sizes.can_build(shape):
        return None
    node.target, node.args = op_name(node).removesuffix("_as"), (match.x, sizes.build(shape))
    return node


def _write_out_of_place(match: Match) -> fx.Node | None:
    """`y = f(x); y += z` becomes `y + z` where nothing else has read `y`."""
    node, written, dtype = match.root, match.x, type_of(match.root).dtype
    if any(torch.promote_types(type_of(s).dtype, dtype) != dtype for s in tensor_inputs(node)):
        return None
    node.op, node.target = "call_function", _OUT_OF_PLACE[op_name(node)]
    written.replace_all_uses_with(node, lambda user: user is not node)
    # The trace counted every write to this memory: one fewer is left for the result.
    node.meta["writes"] = written.meta["writes"] - 1
    written.meta["value"] = type_of(written).but(mutated=False)
    if not node.meta["writes"]:
        _mark_unwritten(node)
    return node


def _mark_unwritten(node: fx.Node) -> None:
    """Clear `mutated` on it, and on the slices that share its memory."""
    node.meta.update(value=type_of(node).but(mutated=False), writes=0)
    for user in node.users:
        if (match := _SLICE.match(user)) and _is_slicing(match.index):
            _mark_unwritten(user)


def _is_slicing(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    return all(entry is ... or isinstance(entry, slice) for entry in entries)
