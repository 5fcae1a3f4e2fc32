"""An `autograd.Function` that is one of torch's activations, such as the GELU of BLOOM.

A trace has it as one op with two graphs, through which no pass can see.
"""

from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.activations import KNOWN, PROBES, SMOOTH_OPS, TOLERANCE
from lorapass.passes.ir.edit import call, replace
from lorapass.passes.ir.ops import applies_autograd_function, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tuple_item, type_of
from lorapass.passes.pattern import only_user


def lift_custom_activations(program: Program) -> None:
    """Replace each one whose values and gradients are those of a known activation."""
    for node in program.nodes:
        if applies_autograd_function(node):
            _lift(program, node)


def _lift(program: Program, node: Any) -> None:
    forward, backward, *arguments = node.args
    tensors, result = list(filter(is_tensor, arguments)), only_user(node)
    if len(tensors) != 1 or result is None or tuple_item(result) != (node, 0):
        return
    graphs: list[Any] = [program.module.get_submodule(each.target) for each in (forward, backward)]
    steps = (step for each in graphs for step in each.graph.nodes if step.op.startswith("call"))
    (x,) = tensors
    if not all(_is_smooth(step) for step in steps) or type_of(x).mutated:
        return
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        probes = torch.tensor(PROBES, dtype=torch.float64, requires_grad=True)
        # The other nodes are sizes, which no smooth op reads.
        values = fx.map_arg(arguments, lambda each: probes if each is x else len(PROBES))
        found = _curve(node.target(*graphs, *values, **node.kwargs)[0], probes)
        for _, function, options in KNOWN:
            expected = _curve(function(probes, **options), probes)
            if (found - expected).abs().le(TOLERANCE * probes.abs().clamp_min(1)).all():
                replace(result, call(node, function, (x,), type_of(result), options))
                for unused in (node, forward, backward):
                    if not unused.users:
                        program.graph.erase_node(unused)
                return


def _is_smooth(step: fx.Node) -> bool:
    """Whether it is a smooth function of tensors and constants, or switches gradients."""
    reads_tensors = all(
        isinstance(each.meta.get("example_value"), torch.Tensor) for each in step.all_input_nodes
    )
    return reads_tensors and op_name(step) in (*SMOOTH_OPS, "_set_grad_enabled")


def _curve(values: torch.Tensor, probes: torch.Tensor) -> torch.Tensor:
    """The values, and the gradients that two gradients of theirs give."""
    grads = (
        torch.autograd.grad(values, probes, torch.full_like(values, size), retain_graph=True)[0]
        for size in (1, -0.3)
    )
    return torch.stack([values.detach(), *grads])
