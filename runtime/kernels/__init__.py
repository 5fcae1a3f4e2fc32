"""Kernels, and the choice among them."""

from lorapass.runtime.kernels.choice import kernel_for
from lorapass.runtime.kernels.interface import Kernel, Part

__all__ = ["Kernel", "Part", "kernel_for"]
