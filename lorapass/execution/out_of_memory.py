"""Turn a failed allocation into an error that says when it happened."""

import contextlib
import errno
from collections.abc import Iterator

import torch

from lorapass.errors import RunError

# torch's words for it, which tools look for.
CPU_OUT_OF_MEMORY = "DefaultCPUAllocator: can't allocate memory"


class OutOfMemoryError(RunError, torch.OutOfMemoryError):
    """Memory has run out.

    It is also torch's own error, and worded like it, for the tools that retry with smaller batches.
    """


@contextlib.contextmanager
def explaining_cpu_out_of_memory(when: str) -> Iterator[None]:
    """Turn a failed allocation on the CPU into our error, where no batch is known to advise on."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_cpu_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"{CPU_OUT_OF_MEMORY}. Memory ran out {when}.") from error


def is_cpu_out_of_memory(error: BaseException) -> bool:
    """torch's allocator raises a bare `RuntimeError`, and a mapping an `OSError`."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    words = (CPU_OUT_OF_MEMORY, "DefaultCPUAllocator: not enough memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)
