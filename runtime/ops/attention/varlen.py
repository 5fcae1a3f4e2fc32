"""An attention mask's ranges as sequences for variable-length attention, found on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.tokens.mask import AttentionMask, KeyRanges

# How a query's range follows from that of the query before it.
_NEW, _GROWS, _STAYS, _SHRINKS = range(4)
# Each sequence has its own copy of its keys. This bounds all copies, as a multiple of the keys.
_MOST_COPIES = 4


class Sequences(NamedTuple):
    """The sequences of one call of variable-length attention.

    `queries` and `keys` number the tokens of the flattened batch, one sequence after another.
    Where they are causal, a sequence's last query sees its last `window` keys, the one before it
    those that are one earlier, and so on. Otherwise each query sees all of its sequence's keys.
    """

    queries: Tensor
    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]
    is_causal: bool
    window: int


def sequences_of(mask: AttentionMask) -> list[Sequences] | None:
    """The causal sequences and the others, if any. None for a mask of another form.

    A query that sees no key is in no sequence.
    """
    if mask.ranges is None:
        return None
    real_keys, starts, stops = _among_real_keys(mask.ranges)
    (seeing,) = (stops > starts).nonzero(as_tuple=True)
    if not len(seeing):
        return None
    starts, stops = starts[seeing], stops[seeing]
    window, budget = int((stops - starts).max()), _MOST_COPIES * mask.rows * mask.keys
    pairs: dict[bool, list[tuple[Tensor, Tensor]]] = {True: [], False: []}
    for first, end, link in _runs(_links(starts, stops, window)):
        pair = seeing[first:end], real_keys[int(starts[first]) : int(stops[end - 1])]
        if (budget := budget - len(pair[1])) < 0:
            return None
        # Padding that a window slides into sees ever fewer keys. Backwards, that is causal.
        pairs[link != _STAYS].append(
            (pair[0].flip(0), pair[1].flip(0)) if link == _SHRINKS else pair
        )
    return [_joined(each, is_causal, window) for is_causal, each in pairs.items() if each]


def _among_real_keys(ranges: KeyRanges) -> tuple[Tensor, Tensor, Tensor]:
    """The real keys of the flattened batch, and each query's start and stop among those."""
    real_before = ranges.real_before()
    in_row = real_before[:, -1:]
    real_before = real_before + (in_row.cumsum(0) - in_row)
    starts, stops = (real_before.gather(1, ends).flatten() for ends in ranges[:2])
    return ranges.is_real.flatten().nonzero()[:, 0], starts, stops


def _links(starts: Tensor, stops: Tensor, window: int) -> Tensor:
    """For each query, how its range follows from the one before."""
    start_step, stop_step = starts.diff(), stops.diff()
    slides = (start_step == 1) & ((stops - starts)[1:] == window)
    links = (
        _GROWS * ((stop_step == 1) & ((start_step == 0) | slides))
        + _STAYS * ((stop_step == 0) & (start_step == 0))
        + _SHRINKS * ((stop_step == 0) & (start_step == 1))
    )
    return torch.cat([links.new_full((1,), _NEW), links])


def _runs(links: Tensor) -> Iterator[tuple[int, int, int]]:
    """Stretches of queries with the same link. A new query joins the stretch that follows it."""
    distinct, counts = (each.tolist() for each in links.unique_consecutive(return_counts=True))
    first = end = 0
    for link, count in zip(distinct, counts, strict=True):
        end += count
        if link != _NEW:
            yield first, end, link
            first = end
            continue
        alone = end if end == len(links) else end - 1
        yield from ((query, query + 1, _GROWS) for query in range(first, alone))
        first = alone


def _joined(pairs: list[tuple[Tensor, Tensor]], is_causal: bool, window: int) -> Sequences:
    queries, keys = zip(*pairs, strict=True)
    counts = [len(each) for each in queries], [len(each) for each in keys]
    return Sequences(torch.cat(queries), torch.cat(keys), *counts, is_causal, window)
