"""Spell out what a trace leaves implicit around ops in place, so that later passes keep it."""

import contextlib

import torch
from torch import fx

from lorapass.errors import PassError
from lorapass.passes.analysis.aliasing import is_copy_beside_a_write, shares_memory, stops_gradient
from lorapass.passes.ir.edit import copy_input
from lorapass.passes.ir.infer_type import infer_type
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, needs_gradient, tensor_inputs, type_of, types_in
from lorapass.runtime.core.traits import Trait

_CHANGE_THE_TYPE = {
    *("unsqueeze_", "squeeze_", "transpose_", "swapaxes_", "swapdims_", "t_", "detach_"),
}


def restore_earlier_types(program: Program) -> None:
    """Give a tensor the type that it had before an op such as `unsqueeze_` or `detach_`.

    A trace has only its last one. The later readers take the tensor from that op.
    """
    changes = [n for n in program.nodes if op_name(n) in _CHANGE_THE_TYPE and is_tensor(n)]
    for change in changes:
        name = change
        while has_trait(name, Trait.IN_PLACE):
            name = name.all_input_nodes[0]
            name.replace_all_uses_with(change, change.__lt__)
    for node in program.nodes if changes else ():
        is_written = any(each.mutated for each in types_in(node))
        if is_written and node.op.startswith("call") and node < changes[-1]:
            with contextlib.suppress(PassError):  # Such an op keeps the type of the trace.
                _infer_again(node)


def _infer_again(node: fx.Node) -> None:
    target = node.target
    if op_name(node) in _CHANGE_THE_TYPE:
        node.target = target[:-1] if isinstance(target, str) else getattr(torch, op_name(node)[:-1])
    elif has_trait(node, Trait.IN_PLACE):
        is_trained = any(map(needs_gradient, node.all_input_nodes))
        node.meta["value"] = type_of(tensor_inputs(node)[0]).but(requires_grad=is_trained)
        return
    try:
        found = infer_type(node)
    finally:
        node.target = target
    types = [
        old.but(shape=new.shape, requires_grad=old.requires_grad or new.requires_grad)
        for old, new in zip(types_in(node), [found] if is_tensor(node) else found, strict=True)
    ]
    node.meta["value"] = types[0] if is_tensor(node) else tuple(types)


def pin_copies(program: Program) -> None:
    """Make explicit each copy that only strides bring about, if a write or `no_grad` shows it."""
    for node in program.nodes:
        is_detached = op_name(node) == "contiguous" and stops_gradient(node)
        is_shown = "example_value" in node.meta and (is_detached or is_copy_beside_a_write(node))
        if is_shown and not shares_memory(node, tensor_inputs(node)[0]):
            copy_input(node, memory_format=torch.contiguous_format)
