"""Compute on the host what decides shapes, so that a step need not wait for its GPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, erase_unused, item
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.target import has_gpu_forms
from lorapass.runtime.core.op import Op
from lorapass.runtime.memory.host_copies import on_host

_HOST = torch.device("cpu")
# Two runs of these give two results, or the op names a device in a way of its own.
_UNREPEATABLE = ("rand", "bernoulli", "multinomial", "empty", "new_empty", "cuda", "copy_to_region")


@dataclass(frozen=True)
class MirrorOnHost:
    """An op's `host_arguments`, such as labels, are computed again from the batch's host copy."""

    name = "mirror-on-host"

    def apply(self, program: Program) -> None:
        if not has_gpu_forms(program):
            return
        repeatable: set[fx.Node] = set()
        for node in program.nodes:
            if _is_repeatable(node) and repeatable.issuperset(tensor_inputs(node)):
                repeatable.add(node)
        readers, wanted = [], set()
        for node in program.nodes:
            if not (sources := _host_inputs(node)):
                continue
            if repeatable.issuperset(sources):
                readers.append(node)
                wanted.update(sources)
            else:
                reason = "it reads more than integer arithmetic on the batch, and waits for the GPU"
                program.skip(op_name(node), self, reason)
        for node in reversed(program.nodes):
            if node in wanted:
                wanted.update(tensor_inputs(node))
        copies = _copy_to_host(program, [node for node in program.nodes if node in wanted])
        for node in readers:
            for position in node.target.host_arguments:  # type: ignore[union-attr]
                node.update_arg(position, _mapped(node.args[position], copies))
        erase_unused(program, lambda node: node in repeatable and node.op != "placeholder")


def _host_inputs(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    for position in getattr(node.target, "host_arguments", ()):
        fx.map_arg(node.args[position], found.append)
    return list(filter(is_tensor, found))


def _is_repeatable(node: fx.Node) -> bool:
    kinds, name = list(types_in(node)), op_name(node)
    if not kinds or any(
        k.dtype.is_floating_point or k.dtype.is_complex or k.mutated for k in kinds
    ):
        return False
    if node.op == "placeholder":
        return is_tensor(node) and not type_of(node).is_parameter
    names_a_number = name == "to" and any(type(each) is int for each in node.args)
    if names_a_number or isinstance(node.target, Op) or type(node.kwargs.get("device")) is int:
        return False
    return bool(name) and not name.startswith(_UNREPEATABLE)


def _copy_to_host(program: Program, nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Each copy stands before its original. One call fetches all inputs."""
    copies: dict[fx.Node, fx.Node] = {}
    if inputs := [node for node in nodes if node.op == "placeholder"]:
        top = next(node for node in program.nodes if node.op != "placeholder")
        fetched = call(top, on_host, inputs, tuple(map(value_of, inputs)))
        copies = {node: item(top, fetched, index) for index, node in enumerate(inputs)}
        for node in (fetched, *copies.values()):
            node.meta.pop("recompute", None)
    for node in nodes[len(inputs) :]:
        args, kwargs = _mapped(node.args, copies), _mapped(node.kwargs, copies)
        copies[node] = call(node, node.target, args, value_of(node), kwargs)
    return copies


def _mapped(arguments: Any, copies: dict[fx.Node, fx.Node]) -> Any:
    def on_the_host(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return _HOST if op_name(value) == "device" else copies.get(value, value)
        names_a_gpu = isinstance(value, str) and value.startswith("cuda")
        return _HOST if names_a_gpu or isinstance(value, torch.device) else value

    return fx.node.map_aggregate(arguments, on_the_host)
