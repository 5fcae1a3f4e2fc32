"""Three collectives, each with the computation beside it as a callback.

A transport calls back once for all rows, or once for each piece while another piece travels. The
rows of a matrix are divided among the ranks by `spans`. Sums are in fp32, and every rank that
gets one gets the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lorapass.runtime.memory.heap import new_buffer

# Takes some rows, valid only during the call, and their place in the whole matrix.
Consume = Callable[[Tensor, slice], None]
# Writes this rank's term for the rows at a place into the fp32 target, or adds it if told to.
Produce = Callable[[Tensor, slice, bool], None]


class Transport(Protocol):
    """A way to run the three collectives, each with its computation as a callback."""

    def gather(self, own: Tensor, spans: Sequence[slice], consume: Consume) -> None:
        """All-gather: show `consume` every rank's rows."""

    def scatter(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        """Reduce-scatter: this rank's rows of the sum, on the device of `like`."""

    def reduce(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        """All-reduce: all rows of the sum."""


def copying(term: Tensor) -> Produce:
    """Produces a term that is already computed."""

    def produce(target: Tensor, span: slice, accumulate: bool) -> None:
        (target.add_ if accumulate else target.copy_)(term[span])

    return produce


def gathered(transport: Transport, own: Tensor, spans: Sequence[slice]) -> Tensor:
    whole = new_buffer(own, (spans[-1].stop, own.shape[1]))
    transport.gather(own, spans, whole_writer(whole))
    return whole


def whole_writer(whole: Tensor) -> Consume:
    def consume(rows: Tensor, span: slice) -> None:
        whole[span] = rows

    return consume


def new_sums(like: Tensor, rows: int, width: int) -> Tensor:
    return new_buffer(like, (rows, width), torch.float32)
