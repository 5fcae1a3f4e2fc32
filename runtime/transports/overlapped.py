"""Asynchronous torch.distributed calls: one rank's rows travel while the next are computed.

On GPUs the second stream is NCCL's own. torch makes it wait for all that the current stream has
queued when a call is made, and `wait` makes the current stream, not the host, wait for it. So each
method here keeps to three rules: what is sent is computed before its call; nothing touches a call's
tensors until its `wait`; and they stay referenced until then, so the allocator cannot reuse them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorapass.runtime.core.spans import even_spans, length
from lorapass.runtime.transports.failures import explaining_lost_ranks
from lorapass.runtime.transports.interface import Consume, Produce, new_sums

# Of an all-reduce, the last piece cannot be hidden.
_REDUCED_PIECES = 4


class Overlapped:
    """The `Transport` of asynchronous calls. In turn `n`, a rank sends to the `n`-th after it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank, self._size = group, group.rank(), group.size()
        self._connected: set[torch.device] = set()

    def gather(self, own: Tensor, spans: Sequence[slice], consume: Consume) -> None:
        own, arrivals = own.contiguous(), []
        for turn in range(1, self._size):
            span = spans[self._rank - turn]
            rows = own.new_empty(length(span), own.shape[1])
            arrivals.append((self._exchange(turn, own, rows), rows, span))
        consume(own, spans[self._rank])
        for works, rows, span in arrivals:
            _wait(works)
            consume(rows, span)

    def scatter(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        own, arrivals = new_sums(like, length(spans[self._rank]), width), []
        for turn in range(1, self._size):
            span = spans[(self._rank + turn) % self._size]
            term, received = new_sums(like, length(span), width), new_sums(like, len(own), width)
            produce(term, span, False)
            arrivals.append((self._exchange(turn, term, received), received, term))
        produce(own, spans[self._rank], False)
        for works, received, _ in arrivals:
            _wait(works)
            own += received
        return own

    def reduce(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        sums, works = new_sums(like, spans[-1].stop, width), []
        for span in even_spans(len(sums), min(_REDUCED_PIECES, max(len(sums), 1))):
            produce(sums[span], span, False)
            with explaining_lost_ranks():
                works.append(dist.all_reduce(sums[span], group=self._group, async_op=True))
        _wait(works)
        return sums

    def _exchange(self, turn: int, sent: Tensor, received: Tensor) -> list[Any]:
        if sent.device not in self._connected:
            # NCCL connects in a group's first call, which a rank with no rows would not make.
            with explaining_lost_ranks():
                dist.all_reduce(sent.new_zeros(1), group=self._group)
            self._connected.add(sent.device)
        ends = ((dist.irecv, received, self._rank - turn), (dist.isend, sent, self._rank + turn))
        ops = [
            dist.P2POp(op, tensor, group=self._group, group_peer=peer % self._size)
            for op, tensor, peer in ends
            if tensor.numel()
        ]
        with explaining_lost_ranks():
            return dist.batch_isend_irecv(ops) if ops else []


def _wait(works: list[Any]) -> None:
    with explaining_lost_ranks():
        for work in works:
            work.wait()
