"""A kernel's operations, by its name. An op holds only the name, so a graph is plain data."""

import functools

from lorapass.runtime.kernels.cpu.operations import Operations
from lorapass.runtime.kernels.select import TRITON, PointwiseOperations, native_kernels


@functools.cache
def cpu_operations(kernel: str) -> Operations:
    """The native code for the instruction set `kernel`, such as "avx2"."""
    return native_kernels()[kernel].operations


@functools.cache
def pointwise_operations(kernel: str) -> "PointwiseOperations":
    """The norms, gates and rotary embeddings of `kernel`: "triton", or an instruction set."""
    if kernel != TRITON:
        return cpu_operations(kernel)
    from lorapass.runtime.kernels.gpu.operations import TritonOperations  # It needs Triton.

    return TritonOperations()
