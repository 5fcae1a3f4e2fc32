"""Memory as the system sees it, and as tensors hold it. Linux only."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

MIB = 2**20


def process_mib(counter: str) -> float:
    """`VmRSS` or `VmHWM`. Not getrusage, whose peak starts from the parent's."""
    (kib,) = re.findall(rf"{counter}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def frozen_mib(model: nn.Module, without: Iterable[Tensor] = ()) -> float:
    frozen = _storages(t for t in (*model.parameters(), *model.buffers()) if not t.requires_grad)
    return sum(frozen[key] for key in frozen.keys() - _storages(without).keys()) / MIB


@contextlib.contextmanager
def counting_saved(model: nn.Module) -> Iterator[dict[int, int]]:
    """Collects the bytes of each storage that autograd saves, but for the model's own."""
    own, saved = _storages((*model.parameters(), *model.buffers())), {}

    def note(tensor: Tensor) -> Tensor:
        saved.update((key, size) for key, size in _storages([tensor]).items() if key not in own)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
