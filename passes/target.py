"""What the passes share that put native ops in the place of torch's."""

from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.kernels import Operations, PointwiseOperations, operations_for

_DTYPES = (torch.float32, torch.bfloat16)


def device_of(program: Program) -> torch.device:
    """Where it runs. Beside a GPU's tensors it may have some of the host's."""
    devices = (node.meta["device"] for node in program.nodes if "device" in node.meta)
    return next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))


def pointwise_operations_of(program: Program) -> "PointwiseOperations | None":
    """None where the PyTorch kernel runs, which the choice of kernel has reported."""
    return operations_for(device_of(program))


def operations_of(program: Program) -> Operations | None:
    """The native code for CPUs, if the program runs on it."""
    operations = pointwise_operations_of(program)
    return operations if isinstance(operations, Operations) else None


def has_gpu_forms(program: Program) -> bool:
    """Whether it runs on a GPU, or in Triton's interpreter as if it did."""
    if device_of(program).type == "cuda":
        return True
    return pointwise_operations_of(program) is not None and operations_of(program) is None


def is_plain(node: Any) -> bool:
    """Whether it is a tensor that native ops can read, and that nothing writes to."""
    if not is_tensor(node) or type_of(node).mutated:
        return False
    dtype = type_of(node).dtype
    return dtype in _DTYPES or (dtype == torch.float16 and _is_on_gpu(node))


def _is_on_gpu(node: fx.Node) -> bool:
    while "device" not in node.meta and node.all_input_nodes:  # A pass has inserted it.
        node = node.all_input_nodes[0]
    return "device" in node.meta and node.meta["device"].type == "cuda"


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
