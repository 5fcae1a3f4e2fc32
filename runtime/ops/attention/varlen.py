"""An attention mask as sequences for variable-length attention, found on the host.

The mask is never formed. It comes as a conjunction of vectors and of comparisons between a vector
over the queries and one over the keys, from which each query's range of keys follows by bisection.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.memory.host_copies import to_device

# How a query's range follows from that of the query before it.
_NEW, _GROWS, _STAYS, _SHRINKS = range(4)
# Each sequence has its own copy of its keys. This bounds all copies, as a multiple of the keys.
_MOST_COPIES = 4


@dataclass(frozen=True)
class Terms:
    """A mask is true where all `flags` are, and where each `key <relation> query` holds.

    All are on the host, and broadcast to `[batch, 1, queries, keys]`. None varies with both
    queries and keys.
    """

    flags: Sequence[Tensor]
    comparisons: Sequence[tuple[Tensor, str, Tensor]]

    def mask_on(self, device: torch.device) -> Tensor:
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        for flags in self.flags:
            mask = mask & to_device(flags, device)
        for key, relation, query in self.comparisons:
            compare = getattr(operator, relation)
            mask = mask & compare(to_device(key, device), to_device(query, device))
        return mask


class Sequences(NamedTuple):
    """`queries` and `keys` number the tokens of the flattened batch, one sequence after another.

    Where they are causal, a sequence's last query sees its last `window` keys, the one before it
    those that are one earlier, and so on. Otherwise each query sees all of its sequence's keys.
    """

    queries: Tensor
    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]
    is_causal: bool
    window: int


def sequences_of(terms: Terms, batch: int, queries: int, keys: int) -> list[Sequences] | None:
    """The causal sequences and the others, if any. None for a mask of another form.

    A query that sees no key is in no sequence.
    """
    if (found := _ranges(terms, batch, queries, keys)) is None:
        return None
    kept_keys, starts, stops = found
    (seeing,) = (stops > starts).nonzero(as_tuple=True)
    if not len(seeing):
        return None
    starts, stops = starts[seeing], stops[seeing]
    window, budget = int((stops - starts).max()), _MOST_COPIES * batch * keys
    pairs: dict[bool, list[tuple[Tensor, Tensor]]] = {True: [], False: []}
    for first, end, link in _runs(_links(starts, stops, window)):
        pair = seeing[first:end], kept_keys[int(starts[first]) : int(stops[end - 1])]
        if (budget := budget - len(pair[1])) < 0:
            return None
        # Padding that a window slides into sees ever fewer keys. Backwards, that is causal.
        pairs[link != _STAYS].append(
            (pair[0].flip(0), pair[1].flip(0)) if link == _SHRINKS else pair
        )
    return [_joined(each, is_causal, window) for is_causal, each in pairs.items() if each]


def _ranges(terms: Terms, batch: int, queries: int, keys: int) -> tuple[Tensor, ...] | None:
    """The keys that some flag does not hide, and each query's range among those."""
    starts = torch.zeros(batch, queries, dtype=torch.int64, device="cpu")
    stops, is_kept = starts + keys, starts.new_ones((batch, keys), dtype=torch.bool)
    for flags in terms.flags:
        if flags.ndim and flags.shape[-1] != 1:
            is_kept = is_kept & flags.expand(batch, 1, 1, keys)[:, 0, 0]
        else:
            stops = stops * flags.expand(batch, 1, queries, 1)[:, 0, :, 0]
    examples = None
    for key, relation, query in sorted(terms.comparisons, key=lambda each: each[1] != "eq"):
        key = key.expand(batch, 1, 1, keys)[:, 0, 0].long().contiguous()
        query = query.expand(batch, 1, queries, 1)[:, 0, :, 0].long().contiguous()
        if examples is not None and _falls(key):
            # Positions start anew in each packed example, and only its own are compared.
            span = key.max() - key.min() + 1
            key, query = key + span * examples[0], query + span * examples[1]
        if _falls(key):
            return None
        if relation == "eq":
            examples = key, query
        if relation in ("lt", "le", "eq"):
            stops = stops.minimum(torch.searchsorted(key, query, right=relation != "lt"))
        if relation in ("gt", "ge", "eq"):
            starts = starts.maximum(torch.searchsorted(key, query, right=relation == "gt"))
    kept_before = torch.cat([starts.new_zeros(1), is_kept.flatten().cumsum(0)])
    rows = torch.arange(batch, device="cpu")[:, None] * keys
    starts, stops = (kept_before[(ends + rows).flatten()] for ends in (starts, stops))
    return is_kept.flatten().nonzero()[:, 0], starts, stops


def _falls(rows: Tensor) -> bool:
    return bool((rows.diff() < 0).any())


def _links(starts: Tensor, stops: Tensor, window: int) -> Tensor:
    start_step, stop_step = starts.diff(), stops.diff()
    slides = (start_step == 1) & ((stops - starts)[1:] == window)
    links = (
        _GROWS * ((stop_step == 1) & ((start_step == 0) | slides))
        + _STAYS * ((stop_step == 0) & (start_step == 0))
        + _SHRINKS * ((stop_step == 0) & (start_step == 1))
    )
    return torch.cat([links.new_full((1,), _NEW), links])


def _runs(links: Tensor) -> Iterator[tuple[int, int, int]]:
    """Stretches of queries with one kind of link. A new query joins the stretch that follows it."""
    kinds, counts = (each.tolist() for each in links.unique_consecutive(return_counts=True))
    first = end = 0
    for kind, count in zip(kinds, counts, strict=True):
        end += count
        if kind != _NEW:
            yield first, end, kind
            first = end
            continue
        alone = end if end == len(links) else end - 1
        yield from ((query, query + 1, _GROWS) for query in range(first, alone))
        first = alone


def _joined(pairs: list[tuple[Tensor, Tensor]], is_causal: bool, window: int) -> Sequences:
    queries, keys = zip(*pairs, strict=True)
    counts = [len(each) for each in queries], [len(each) for each in keys]
    return Sequences(torch.cat(queries), torch.cat(keys), *counts, is_causal, window)
