"""What the passes share that put native ops in the place of torch's."""

from typing import Any

import torch
from torch import fx

from lorapass.passes.ir import Program, is_tensor, type_of
from lorapass.passes.vocabulary import op_name
from lorapass.runtime.kernels import Operations, operations_for

_DTYPES = (torch.float32, torch.bfloat16)


def operations_of(program: Program) -> Operations | None:
    """None where the PyTorch kernel runs, which the choice of kernel has reported."""
    devices = {node.meta["device"].type for node in program.nodes if "device" in node.meta}
    return operations_for(torch.device("cpu")) if devices <= {"cpu", "meta"} else None


def is_plain(node: Any) -> bool:
    """Whether it is a tensor that native ops can read, and that nothing writes to."""
    return is_tensor(node) and type_of(node).dtype in _DTYPES and not type_of(node).mutated


def is_last_dim(dim: Any, node: fx.Node) -> bool:
    (dim,) = dim if isinstance(dim, list | tuple) and len(dim) == 1 else (dim,)
    return isinstance(dim, int) and dim in (-1, type_of(node).ndim - 1)


def relax_views(program: Program) -> None:
    """A native op's result may have other strides than torch's, which a `view` could refuse."""
    for node in program.nodes:
        if op_name(node) != "view" or node.op != "call_method" or node.kwargs:
            continue
        if not isinstance(node.args[-1], torch.dtype) and not type_of(node).mutated:
            node.target = "reshape"
