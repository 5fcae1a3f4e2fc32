"""Kernels, and the choice among them."""

from lorapass.runtime.kernels.cpu.operations import Operations
from lorapass.runtime.kernels.interface import Kernel, KernelArgs
from lorapass.runtime.kernels.select import PointwiseOperations, kernel_for, operations_for

__all__ = [
    "Kernel",
    "KernelArgs",
    "Operations",
    "PointwiseOperations",
    "kernel_for",
    "operations_for",
]
