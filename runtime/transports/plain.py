"""One blocking torch.distributed collective, with all the computation before or after it."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.core.spans import length
from lorapass.runtime.transports.failures import explaining_lost_ranks
from lorapass.runtime.transports.interface import Consume, Produce, new_sums


class Plain:
    """The `Transport` of one blocking torch.distributed call."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def gather(self, own: Tensor, spans: Sequence[slice], consume: Consume) -> None:
        padded = own.new_empty(len(spans), max(map(length, spans)), own.shape[1])
        with explaining_lost_ranks():
            dist.all_gather(list(padded), _padded(own, padded.shape[1]), self._group)
        whole = padded.flatten(0, 1)
        if len(whole) != spans[-1].stop:
            whole = torch.cat([p[: length(s)] for p, s in zip(padded, spans, strict=True)])
        consume(whole, slice(0, len(whole)))

    def scatter(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        term = whole_term(produce, spans, like, width)
        own = new_sums(like, max(map(length, spans)), width)
        with explaining_lost_ranks():
            dist.reduce_scatter(own, [_padded(term[s], len(own)) for s in spans], group=self._group)
        return own[: length(spans[self._group.rank()])]

    def reduce(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        sums = whole_term(produce, spans, like, width)
        with explaining_lost_ranks():
            dist.all_reduce(sums, group=self._group)
        return sums


def whole_term(produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
    term = new_sums(like, spans[-1].stop, width)
    produce(term, slice(0, len(term)), False)
    return term


def _padded(rows: Tensor, count: int) -> Tensor:
    # gloo takes only equal sizes, and reads the wrong elements of a view with gaps.
    return rows.contiguous() if len(rows) == count else F.pad(rows, (0, 0, 0, count - len(rows)))
