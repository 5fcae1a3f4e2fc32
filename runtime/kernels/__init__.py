"""Kernels, and the choice among them."""

import torch

from lorapass.runtime.kernels.interface import Kernel, Part
from lorapass.runtime.kernels.pytorch import PyTorchKernel

__all__ = ["Kernel", "Part", "kernel_for"]


def kernel_for(device: torch.device) -> Kernel:
    """The fastest kernel for `device`."""
    return PyTorchKernel()
