"""Find and load the native library."""

import ctypes
import importlib.metadata
from pathlib import Path

import lorapass.runtime
from lorapass.runtime.kernels.cpu import abi

FILE_NAME = "liblorapass.so"
REINSTALL = "reinstall lorapass with pip's --force-reinstall --no-deps --no-cache-dir"


class LibraryError(Exception):
    """The native library cannot be used. The message gives the reason and the remedy."""


def find_library() -> Path:
    """The library beside the `runtime` package, which an editable install has in two folders."""
    folders = [Path(folder) for folder in lorapass.runtime.__path__]
    for folder in folders:
        if (folder / FILE_NAME).is_file():
            return folder / FILE_NAME
    # Only the first install on the path is the one that Python would have imported.
    distribution = next(iter(importlib.metadata.distributions(name="lorapass")), None)
    if distribution is not None:
        installed = Path(str(distribution.locate_file("lorapass")))
        if (installed / "runtime" / FILE_NAME).is_file():
            raise LibraryError(
                f"lorapass was imported from the sources in {folders[0].parent}, which hide the "
                f"installed copy in {installed}. Run from another folder, or install the sources "
                "with `pip install -e .`"
            )
    raise LibraryError(
        f"{FILE_NAME} is not in {folders[0]}: lorapass was not installed, or no C++ compiler was "
        f"found then. Install g++ (on Windows, MinGW-w64's) or clang++, then {REINSTALL}"
    )


def load_library(file: Path) -> ctypes.CDLL:
    """Load `file` and declare its functions."""
    try:
        library = ctypes.CDLL(str(file))
        version = _declare(library, "lorapass_abi_version")()
    except (OSError, AttributeError) as error:
        raise LibraryError(f"{file} does not load ({error}). To rebuild it, {REINSTALL}") from None
    if version != abi.VERSION:
        raise LibraryError(
            f"{file} is stale: it has interface version {version}, and this code needs "
            f"{abi.VERSION}. To rebuild it, {REINSTALL}"
        )
    _declare(library, "lorapass_connect_threads", ctypes.c_void_p, ctypes.c_int64)
    _declare(library, "lorapass_processor", ctypes.c_char_p)
    _declare(library, "lorapass_request_tiles")
    _declare(library, "lorapass_connect_torch", ctypes.c_char_p)
    _declare(library, "lorapass_try_torch")
    _declare(library, "lorapass_can_run", ctypes.c_int64, ctypes.c_int64)
    _declare(library, "lorapass_linear_forward", ctypes.c_char_p, ctypes.c_char_p)
    _declare(library, "lorapass_linear_backward", ctypes.c_char_p, ctypes.c_char_p)
    _declare(library, "lorapass_spin", *[ctypes.c_int64] * 4)
    return library


def _declare(library: ctypes.CDLL, name: str, *arguments: type) -> "ctypes._NamedFuncPointer":
    function = getattr(library, name)
    function.argtypes = arguments
    function.restype = ctypes.c_int64
    return function
