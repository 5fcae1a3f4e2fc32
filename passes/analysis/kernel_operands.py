"""Which tensors a fused kernel can take: for the passes that replace torch's ops with such."""

from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.target import Target
from lorapass.passes.ir.values import is_tensor, type_of


def is_kernel_operand(node: Any, target: Target) -> bool:
    """Whether it is a tensor that the target's kernels can read, and that nothing writes to."""
    if not is_tensor(node) or type_of(node).mutated:
        return False
    return type_of(node).dtype in target.kernel_dtypes and not stays_on_host(node)


def stays_on_host(node: fx.Node) -> bool:
    """Whether it is a CPU tensor in a graph that otherwise runs on an accelerator."""
    return node.meta.get("on_host", False)


def is_last_dim(dim: Any, node: fx.Node) -> bool:
    """Whether `dim`, a number or a list of one, is the last dimension of the tensor `node`."""
    (dim,) = dim if isinstance(dim, list | tuple) and len(dim) == 1 else (dim,)
    return isinstance(dim, int) and dim in (-1, type_of(node).ndim - 1)


def relax_views(program: Program) -> None:
    """Turn each `view` into `reshape`, as a kernel's result may have other strides than torch's."""
    for node in program.nodes:
        if op_name(node) != "view" or node.op != "call_method" or node.kwargs:
            continue
        if not isinstance(node.args[-1], torch.dtype) and not type_of(node).mutated:
            node.target = "reshape"
