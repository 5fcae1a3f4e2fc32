"""Another transport's wires, without its overlap: the computation is one call, as in `Plain`."""

from collections.abc import Sequence

from torch import Tensor

from lorapass.runtime.transports.interface import Consume, Produce, Transport, copying, gathered
from lorapass.runtime.transports.plain import whole_term


class Unfused:
    """A `Transport` that sends as another does, but computes in one call."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner

    def gather(self, own: Tensor, spans: Sequence[slice], consume: Consume) -> None:
        consume(gathered(self._inner, own, spans), slice(0, spans[-1].stop))

    def scatter(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        term = whole_term(produce, spans, like, width)
        return self._inner.scatter(copying(term), spans, like, width)

    def reduce(self, produce: Produce, spans: Sequence[slice], like: Tensor, width: int) -> Tensor:
        term = whole_term(produce, spans, like, width)
        return self._inner.reduce(copying(term), spans, like, width)
