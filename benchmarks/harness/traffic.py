"""Count what a rank's transports really carry, beside what a report says that they will."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch.distributed as dist

from lorapass.runtime.transports.group import Group
from lorapass.runtime.transports.overlapped import Overlapped
from lorapass.runtime.transports.plain import Plain
from lorapass.runtime.transports.shared_memory import SharedMemory
from lorapass.runtime.transports.unfused import Unfused

# How many calls there are of each kind and size in bytes.
Traffic = Counter[tuple[str, int]]


def _gathered(own: Any, spans: Any, consume: Any) -> int:
    return spans[-1].stop * own.shape[1] * own.element_size()


def _summed(produce: Any, spans: Any, like: Any, width: int) -> int:
    return spans[-1].stop * width * 4


def _sent(tensors: Any, *_: Any) -> int:
    """torch's stages check that they agree by passing one integer on, which is not counted."""
    return tensors[0].nbytes if tensors[0].numel() > 1 or tensors[0].is_floating_point() else 0


@contextlib.contextmanager
def counting_traffic() -> Iterator[Traffic]:
    """Only the outermost call counts, as one transport may run on another."""
    found, open_calls = Traffic(), []

    def counted(owner: Any, method: str, kind: str, size: Callable[..., int]) -> Any:
        original = getattr(owner, method)

        def call(self: Any, *args: Any) -> Any:
            if not open_calls and (count := size(*args)):
                found[kind, count] += 1
            open_calls.append(kind)
            try:
                return original(self, *args)
            finally:
                open_calls.pop()

        return mock.patch.object(owner, method, call)

    patches = [
        counted(Group, "all_reduce", "all-reduce", lambda term: 4 * term.numel()),
        counted(dist.ProcessGroup, "send", "send", _sent),
    ]
    for transport in (Plain, Overlapped, SharedMemory, Unfused):
        patches += [
            counted(transport, "gather", "all-gather", _gathered),
            counted(transport, "scatter", "reduce-scatter", _summed),
            counted(transport, "reduce", "all-reduce", _summed),
        ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield found


def predicted_traffic(report: Mapping[str, Any], rank: int) -> Traffic:
    """In one step. `report` is a `to_dict`."""
    found, place = Traffic(), report["ranks"][rank]["pp"]
    for each in report["collectives"]:
        if each["stage"] % report["plan"]["pp"] == place:
            found[each["kind"], each["bytes"]] += each["calls"]
    return found
