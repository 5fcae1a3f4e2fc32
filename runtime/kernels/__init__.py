"""Kernels, and the choice among them."""

from lorapass.runtime.kernels.choice import PointwiseOperations, kernel_for, operations_for
from lorapass.runtime.kernels.interface import Kernel, Part
from lorapass.runtime.kernels.operations import Operations

__all__ = ["Kernel", "Operations", "Part", "PointwiseOperations", "kernel_for", "operations_for"]
