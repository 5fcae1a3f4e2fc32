"""Between CPU ranks on one host, the kernel reads and writes its tiles in shared memory.

Each rank has two buffers, which rounds use in turn. A round ends on a rank only after it has heard,
directly or not, from every other, so a buffer is free again two rounds later.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lorapass.errors import RunError
from lorapass.runtime.core.spans import ceil_div, even_spans, length
from lorapass.runtime.transports.interface import Consume, Produce, new_sums, whole_writer
from lorapass.runtime.transports.segment import Segment

_TOTAL_BYTES = 32 << 20
_LEAST_BUFFER_BYTES = 2 << 20


class SharedMemory:
    """The `Transport` between CPU ranks on one host, through a shared segment."""

    def __init__(self, group: dist.ProcessGroup, buffer_bytes: int | None = None) -> None:
        self._rank, self._size = group.rank(), group.size()
        share = _TOTAL_BYTES // (2 * self._size) // 4096 * 4096
        self._buffer_bytes = buffer_bytes or max(share, _LEAST_BUFFER_BYTES)
        self._segment = Segment(group, 2 * self._size * self._buffer_bytes)
        self._sides = self._segment.data.view(2, self._size, self._buffer_bytes)
        self._round = 0

    def gather(self, own: Tensor, spans: Sequence[slice], consume: Consume) -> None:
        first = spans[self._rank].start
        for pieces, buffers in self._rounds(spans, own.shape[1], own.dtype):
            buffers[self._rank].copy_(own[_from(first, pieces[self._rank])])
            self._share(pieces, buffers, consume)

    def scatter(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        own = new_sums(like, length(spans[self._rank]), width)
        first = spans[self._rank].start
        for pieces, buffers in self._rounds(spans, width, torch.float32):
            target = own[_from(first, pieces[self._rank])]
            self._sum_around_ring(produce, pieces, buffers, target)
            target += buffers[self._rank]
        return own

    def reduce(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        sums = new_sums(like, spans[-1].stop, width)
        for pieces, buffers in self._rounds(spans, width, torch.float32):
            target = sums[pieces[self._rank]]
            self._sum_around_ring(produce, pieces, buffers, target)
            buffers[self._rank] += target
            self._share(pieces, buffers, whole_writer(sums))
        return sums

    def _sum_around_ring(
        self, produce: Produce, pieces: list[slice], buffers: list[Tensor], own_term: Tensor
    ) -> None:
        """Leave this rank's term for its rows in `own_term`, and the others' sum in its buffer."""
        before, after = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        for turn in range(1, self._size):
            owner = (self._rank + turn) % self._size
            if turn > 1:
                self._segment.wait(before)
            produce(buffers[owner], pieces[owner], turn > 1)
            self._segment.signal(after)
        produce(own_term, pieces[self._rank], False)
        self._segment.wait(before)

    def _share(self, pieces: list[slice], buffers: list[Tensor], consume: Consume) -> None:
        peers = [(self._rank + turn) % self._size for turn in range(1, self._size)]
        for peer in peers:
            self._segment.signal(peer)
        consume(buffers[self._rank], pieces[self._rank])
        for peer in peers:
            self._segment.wait(peer)
            consume(buffers[peer], pieces[peer])

    def _rounds(
        self, spans: Sequence[slice], width: int, dtype: torch.dtype
    ) -> Iterator[tuple[list[slice], list[Tensor]]]:
        """For each round, each rank's rows and its buffer in their shape."""
        row_bytes = width * dtype.itemsize
        if row_bytes > self._buffer_bytes:
            raise RunError(f"rows of {width} values do not fit shared memory: use mc2='off'")
        count = max(1, ceil_div(max(map(length, spans)), self._buffer_bytes // max(row_bytes, 1)))
        cuts = [[_from(-s.start, piece) for piece in even_spans(length(s), count)] for s in spans]
        for pieces in zip(*cuts, strict=True):
            self._round += 1
            buffers = [
                buffer[: length(piece) * row_bytes].view(dtype).view(length(piece), width)
                for buffer, piece in zip(self._sides[self._round % 2], pieces, strict=True)
            ]
            yield list(pieces), buffers


def _from(origin: int, span: slice) -> slice:
    return slice(span.start - origin, span.stop - origin)
