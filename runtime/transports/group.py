"""A group of ranks, and the transports that it has."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lorapass.errors import RunError
from lorapass.notices import notice
from lorapass.runtime.core.spans import even_spans
from lorapass.runtime.transports.interface import Transport, copying, gathered
from lorapass.runtime.transports.overlapped import Overlapped
from lorapass.runtime.transports.plain import Plain
from lorapass.runtime.transports.segment import UnavailableError
from lorapass.runtime.transports.shared_memory import SharedMemory
from lorapass.runtime.transports.unfused import Unfused

VARIABLE = "LORAPASS_SHARED_MEMORY"
_FLAT_WIDTH = 1024


class Group:
    """A group of ranks, with its transports.

    `mc2="off"` means plain torch.distributed calls and nothing else.
    """

    def __init__(self, process_group: dist.ProcessGroup, mc2: str) -> None:
        self.process_group = process_group
        self.rank, self.size = process_group.rank(), process_group.size()
        self._plain = Plain(process_group)
        self._overlapped = Overlapped(process_group)
        self._shared = None if mc2 == "off" else _shared_memory(process_group)

    def shares_memory(self, like: Tensor) -> bool:
        return self._shared is not None and like.is_cpu

    def link_of(self, device: torch.device) -> str:
        """What carries that device's tensors."""
        if self._shared and device.type == "cpu":
            return "shared memory"
        pairs = dist.get_backend_config(self.process_group).split(",")
        return dict(pair.split(":") for pair in pairs).get(device.type, "nothing")

    def transport(self, like: Tensor, fused: bool) -> Transport:
        if self._shared is not None and like.is_cpu:
            return self._shared if fused else Unfused(self._shared)
        return self._overlapped if fused else self._plain

    def spans(self, rows: int) -> list[slice]:
        return even_spans(rows, self.size)

    def all_gather(self, own: Tensor, spans: Sequence[slice]) -> Tensor:
        return gathered(self._for_copies(own), own, spans)

    def all_reduce(self, term: Tensor) -> Tensor:
        """The sum of every rank's `term`, of any shape, in new memory."""
        count = term.numel()
        width = term.shape[-1] if term.ndim > 1 and 0 < term.shape[-1] < 2**16 else _FLAT_WIDTH
        flat = term.reshape(count)
        rows = (F.pad(flat, (0, -count % width)) if count % width else flat).view(-1, width)
        sums = self._for_copies(term).reduce(copying(rows), self.spans(len(rows)), term, width)
        return sums.view(-1)[:count].view(term.shape).to(term.dtype)

    def _for_copies(self, like: Tensor) -> Transport:
        return self._shared if self._shared is not None and like.is_cpu else self._plain


def _shared_memory(group: dist.ProcessGroup) -> SharedMemory | None:
    # One rank's setting must hold for all, or they would wait for each other in different places.
    allowed = torch.tensor([[float(os.environ.get(VARIABLE) != "0")]], device="cpu")
    spans = even_spans(group.size(), group.size())
    if not gathered(Plain(group), allowed, spans).all():
        return None
    try:
        return SharedMemory(group)
    except UnavailableError as error:
        if error.is_local:
            notice(f"no shared memory ({error}): ranks talk through torch.distributed (slower)")
        return None


_GROUPS: dict[tuple[tuple[int, ...], bool], Group] = {}


def open_group(process_group: dist.ProcessGroup, mc2: str) -> Group:
    """A collective call, after which ops can find the group by its ranks."""
    key = tuple(dist.get_process_group_ranks(process_group)), mc2 == "off"
    if key not in _GROUPS or _GROUPS[key].process_group is not process_group:
        _GROUPS[key] = Group(process_group, mc2)
    return _GROUPS[key]


def find_group(ranks: tuple[int, ...], mc2: str) -> Group:
    try:
        return _GROUPS[ranks, mc2 == "off"]
    except KeyError:
        raise RunError(
            "this model is one rank's shard, and runs only in the process that transformed it"
        ) from None
