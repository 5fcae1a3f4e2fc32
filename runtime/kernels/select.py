"""Choose a kernel for a device."""

import ctypes
import functools
import os
from typing import TYPE_CHECKING, TypeAlias

import torch

from lorapass.errors import PlanError, did_you_mean
from lorapass.notices import notice
from lorapass.runtime.kernels.cpu.abi import PATHS, WRONG_PRODUCT, can_run
from lorapass.runtime.kernels.cpu.blas import BlasKernel, torchs_fastest_dtype
from lorapass.runtime.kernels.cpu.kernel import NativeKernel
from lorapass.runtime.kernels.cpu.library import REINSTALL, LibraryError, find_library, load_library
from lorapass.runtime.kernels.cpu.matrix_units import (
    connect_torch,
    onednn_fallback_reason,
    torch_has_tiles,
)
from lorapass.runtime.kernels.cpu.operations import Operations
from lorapass.runtime.kernels.cpu.processor import TIMED_PATHS, preferred_paths, processor_of
from lorapass.runtime.kernels.cpu.threads import connect_threads, threads_fallback_reason
from lorapass.runtime.kernels.interface import Kernel
from lorapass.runtime.kernels.products import has_bf16
from lorapass.runtime.kernels.pytorch import PyTorchKernel

if TYPE_CHECKING:
    from lorapass.runtime.kernels.gpu.operations import TritonOperations

PointwiseOperations: TypeAlias = "Operations | TritonOperations"

VARIABLE = "LORAPASS_KERNEL"
CPU_KERNELS = (*PATHS, BlasKernel.name)  # those that need the native library
KERNEL_NAMES = (*CPU_KERNELS, PyTorchKernel.name)
TRITON = "triton"


def kernel_for(device: torch.device) -> Kernel:
    """The fastest kernel for `device`, or the one that `LORAPASS_KERNEL` names."""
    return _choose(device.type, os.environ.get(VARIABLE, ""))


def operations_for(device: torch.device) -> "PointwiseOperations | None":
    """The native or Triton code besides the linears. None where the PyTorch kernel runs."""
    return getattr(kernel_for(device), "operations", None)


@functools.cache
def native_kernels() -> dict[str, NativeKernel]:
    """The paths that this machine can run. Raises `LibraryError`."""
    library = _library()
    return {name: NativeKernel(library, name) for name in PATHS if can_run(library, name)}


def native_path(kernel: str) -> NativeKernel:
    """The path that runs the native ops of one of `CPU_KERNELS`."""
    return native_kernels()[_fastest_own_path() if kernel == BlasKernel.name else kernel]


@functools.cache
def _library() -> ctypes.CDLL:
    library = load_library(find_library())
    if reason := threads_fallback_reason():
        notice(f"the native code uses ONE THREAD, so torch multiplies by default: {reason}.")
    connect_threads(library)
    connect_torch(library)
    return library


@functools.cache
def _choose(device_type: str, forced: str) -> Kernel:
    if forced and forced not in (names := (*KERNEL_NAMES, TRITON)):
        raise PlanError(
            f"{VARIABLE}={forced!r} is invalid: it must be one of {', '.join(names)}."
            + did_you_mean(forced, names)
        )
    if device_type == "cuda":
        return _gpu_kernel(forced)
    if forced == TRITON:
        return _interpreted_kernel(device_type)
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
    name = _forced_name(forced) if forced else _default_name()
    if name != BlasKernel.name:
        return kernels[name]
    return BlasKernel(native_path(name), torchs_fastest_dtype(torch_has_tiles(_library())))


def _default_name() -> str:
    """A path of ours, unless torch's product may be faster."""
    library, path, wanted = _library(), _fastest_own_path(), _own_paths()[0]
    if path != wanted:
        notice(
            f"this build lacks the {wanted} path that suits this CPU, so {path} takes its place. "
            f"Install a newer C++ compiler, then {REINSTALL}."
        )
    if path not in TIMED_PATHS or threads_fallback_reason():
        return BlasKernel.name
    if "onednn" not in preferred_paths(processor_of(library)):
        return path
    if not (reason := onednn_fallback_reason(library)):
        return "onednn"
    if torch_has_tiles(library):
        notice(f"the onednn path cannot run, so the blas kernel uses the AMX tiles: {reason}.")
        return BlasKernel.name
    notice(f"THIS CPU'S AMX TILES ARE NOT USED, so the slower {path} path runs: {reason}.")
    return path


def _fastest_own_path() -> str:
    return next(each for each in _own_paths() if each in native_kernels())


def _own_paths() -> list[str]:
    """The paths that suit this CPU and need nothing of torch, fastest first."""
    return [each for each in preferred_paths(processor_of(_library())) if each != "onednn"]


def _forced_name(path: str) -> str:
    library = _library()
    has_amx = "amx" in processor_of(library).features
    if path == "amx" and has_amx and not library.lorapass_request_tiles():
        return _default_name()  # Its notice tells of the refusal.
    if path not in (names := [*native_kernels(), BlasKernel.name, PyTorchKernel.name]):
        raise PlanError(
            f"{VARIABLE}={path!r} is not available on this CPU or in this build: "
            f"choose one of {', '.join(names)}."
        )
    if path == "onednn" and library.lorapass_try_torch() == WRONG_PRODUCT:
        raise PlanError(f"{VARIABLE}={path!r} cannot run: torch's brgemm gives a wrong product.")
    if path == "amx_emulated" or (path == "onednn" and onednn_fallback_reason(library)):
        notice(f"{VARIABLE}={path!r} runs without AMX tiles here, which is slow: it is for tests.")
    return path


def _gpu_kernel(forced: str) -> Kernel:
    """The name of a CPU's path says nothing about a GPU."""
    device = torch.device("cuda", torch.cuda.current_device())
    compute_dtype = torch.bfloat16 if has_bf16(device) else torch.float16
    if forced == PyTorchKernel.name:
        return PyTorchKernel(compute_dtype)
    try:
        from lorapass.runtime.kernels.gpu.kernel import TritonKernel
        from lorapass.runtime.kernels.gpu.trial import try_out

        try_out(kernel := TritonKernel(compute_dtype), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Its compiler, its C compiler and the driver each have their own.
        if forced == TRITON:
            raise PlanError(f"{VARIABLE}={TRITON!r} cannot run: {_fault(error)}") from error
        notice(f"NO TRITON KERNEL, so the slower PyTorch kernel runs: {_fault(error)}")
        return PyTorchKernel(compute_dtype)
    return kernel


def _interpreted_kernel(device_type: str) -> Kernel:
    try:
        from lorapass.runtime.kernels.gpu.kernel import TritonKernel
        from lorapass.runtime.kernels.gpu.programs.elements import IS_INTERPRETED
    except ImportError as error:
        raise PlanError(f"{VARIABLE}={TRITON!r} cannot run: {_fault(error)}") from None
    if IS_INTERPRETED:
        return TritonKernel(torch.bfloat16)
    if torch.cuda.is_available():  # It is meant for the GPU's tensors.
        return _choose(device_type, "")
    raise PlanError(
        f"{VARIABLE}={TRITON!r} needs a GPU, or else TRITON_INTERPRET=1 for Triton's interpreter"
    )


def _fault(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] == TRITON:
        return "Triton is not installed. Install it with `pip install 'lorapass[triton]'`"
    return f"Triton fails here ({type(error).__name__}: {str(error).strip()[-300:]})"
