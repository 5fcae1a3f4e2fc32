"""Remove what a trace holds but does not need, so that later patterns are short."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, POINTWISE, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, value_of

_OUT_OF_PLACE: dict[str, Any] = {
    "add_": operator.add,
    "sub_": operator.sub,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "masked_fill_": torch.masked_fill,
}
_OF_TWO_TENSORS: dict[str, Any] = {"max": torch.maximum, "min": torch.minimum}
# Their result shares memory with nothing.
_FRESH = POINTWISE | {"linear", "matmul", "addmm", "embedding", "grouped_mm"}


@dataclass(frozen=True)
class Simplify:
    """Drops ops that return their input, reads of sizes, and in-place writes that nobody sees."""

    name = "simplify"

    def apply(self, program: Program) -> None:
        sizes = Sizes(program)
        for node in program.nodes:
            if op_name(node) in ("size", "shape", "numel") and sizes.can_build(value_of(node)):
                _substitute(node, sizes.build(value_of(node)))
            elif _returns_its_input(node):
                replace(node, node.all_input_nodes[0])
            elif op_name(node) in _OF_TWO_TENSORS and len(node.args) == 2:
                _spell_pointwise(node)
            else:
                _forget_model_tensor(node, sizes)
        erase_unused(program)
        for node in program.nodes:
            _write_out_of_place(node)


def _substitute(node: fx.Node, size: Any) -> None:
    for user in list(node.users):
        if op_name(user) == "getitem" and user.args[0] is node and isinstance(size, tuple):
            index = user.args[1]
            if isinstance(index, int):
                _substitute(user, size[index])
                continue
        if user.op != "output":
            user.args = fx.map_arg(user.args, lambda arg: size if arg is node else arg)
            user.kwargs = fx.map_arg(user.kwargs, lambda arg: size if arg is node else arg)


def _spell_pointwise(node: fx.Node) -> None:
    """`max` of a tensor and a dim is a reduction, but of two tensors it is `maximum`."""
    if all(map(is_tensor, node.args)):
        node.op, node.target = "call_function", _OF_TWO_TENSORS[op_name(node)]


def _forget_model_tensor(node: fx.Node, sizes: Sizes) -> None:
    """`x.type_as(y)` and `x.view_as(y)` need nothing of `y` that its type does not say."""
    name = op_name(node)
    if node.op != "call_method" or len(node.args) != 2 or not is_tensor(node.args[1]):
        return
    x: Any = node.args[0]
    if name in ("to", "type_as") and node.meta.get("device") == x.meta.get("device"):
        node.target, node.args = "to", (x, type_of(node).dtype)
    elif name in ("view_as", "reshape_as", "expand_as") and sizes.can_build(type_of(node).shape):
        node.target, node.args = name.removesuffix("_as"), (x, sizes.build(type_of(node).shape))


def _returns_its_input(node: fx.Node) -> bool:
    name = op_name(node)
    if name == "dropout":
        return argument(node, 1, "p", 0.5) == 0 or argument(node, 2, "training", True) is False
    if name not in CASTS or not is_tensor(node) or {"copy", "memory_format"} & node.kwargs.keys():
        return False
    source = node.all_input_nodes[0]
    same_device = node.meta.get("device") == source.meta.get("device")
    copies = any(arg is True for arg in node.args)
    return same_device and not copies and type_of(node).dtype == type_of(source).dtype


def _write_out_of_place(node: fx.Node) -> None:
    """`y = f(x); y += z` becomes `y + z` where nothing else has read `y`."""
    target = _OUT_OF_PLACE.get(op_name(node))
    if target is None or node.kwargs or not is_tensor(node):
        return
    if len(node.args) != (3 if target is torch.masked_fill else 2):
        return
    written = node.args[0]
    assert isinstance(written, fx.Node)
    if op_name(written) not in _FRESH or min(written.users) is not node:
        return
    dtype = type_of(node).dtype
    if any(torch.promote_types(type_of(s).dtype, dtype) != dtype for s in tensor_inputs(node)):
        return
    node.op, node.target = "call_function", target
    written.replace_all_uses_with(node, lambda user: user is not node)
    # The trace counted every write to this memory: one fewer is left for the result.
    node.meta["writes"] = written.meta["writes"] - 1
    written.meta["value"] = type_of(written).but(mutated=False)
    if not node.meta["writes"]:
        _mark_unwritten(node)


def _mark_unwritten(node: fx.Node) -> None:
    """It, and the slices that share its memory."""
    node.meta.update(value=type_of(node).but(mutated=False), writes=0)
    for user in node.users:
        if op_name(user) == "getitem" and _is_slicing(user.args[1]):
            _mark_unwritten(user)


def _is_slicing(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    return all(entry is ... or isinstance(entry, slice) for entry in entries)
