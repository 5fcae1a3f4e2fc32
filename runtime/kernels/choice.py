"""Choose a kernel for a device."""

import functools
import os

import torch

from lorapass.errors import PlanError, did_you_mean
from lorapass.notices import notice
from lorapass.runtime.kernels.abi import ARITHMETICS, PATHS
from lorapass.runtime.kernels.interface import Kernel
from lorapass.runtime.kernels.library import LibraryError, find_library, load_library
from lorapass.runtime.kernels.native import NativeKernel
from lorapass.runtime.kernels.operations import Operations
from lorapass.runtime.kernels.pytorch import PyTorchKernel

VARIABLE = "LORAPASS_KERNEL"
KERNEL_NAMES = (*PATHS, PyTorchKernel.name)


def kernel_for(device: torch.device) -> Kernel:
    """The fastest kernel for `device`, or the one that `LORAPASS_KERNEL` names."""
    return _choose(device.type, os.environ.get(VARIABLE, ""))


def operations_for(device: torch.device) -> Operations | None:
    """The native code besides the linears. None where the PyTorch kernel runs."""
    kernel = kernel_for(device)
    return kernel.operations if isinstance(kernel, NativeKernel) else None


@functools.cache
def native_kernels() -> dict[str, NativeKernel]:
    """The paths that this machine can run, fastest first. Raises `LibraryError`."""
    library = load_library(find_library())
    if not library.lorapass_is_threaded():
        notice(
            "the native kernel was built without OpenMP and uses ONE THREAD. Install your "
            f"compiler's OpenMP package and reinstall lorapass, or set {VARIABLE}=pytorch."
        )
    fp32 = ARITHMETICS[torch.float32]
    runnable = [name for path, name in enumerate(PATHS) if library.lorapass_can_run(path, fp32)]
    return {name: NativeKernel(library, name) for name in runnable}


@functools.cache
def _choose(device_type: str, forced: str) -> Kernel:
    if forced and forced not in KERNEL_NAMES:
        raise PlanError(
            f"{VARIABLE}={forced!r} is invalid: it must be one of {', '.join(KERNEL_NAMES)}."
            + did_you_mean(forced, KERNEL_NAMES)
        )
    if forced == PyTorchKernel.name:
        return PyTorchKernel()
    if device_type != "cpu":
        notice(f"there is no native kernel for {device_type} devices: using the PyTorch kernel.")
        return PyTorchKernel()
    try:
        kernels = native_kernels()
    except LibraryError as error:
        if forced:
            raise PlanError(
                f"{VARIABLE}={forced!r} needs the native kernel, but {error}."
            ) from None
        notice(f"NO NATIVE KERNEL, so the slower PyTorch kernel runs: {error}.")
        return PyTorchKernel()
    if forced and forced not in kernels:
        raise PlanError(
            f"{VARIABLE}={forced!r} is not available on this CPU or in this build: "
            f"choose one of {', '.join([*kernels, PyTorchKernel.name])}."
        )
    return kernels[forced] if forced else next(iter(kernels.values()))
