"""The tokens of a batch that its loss can depend on. Kernels may leave out the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorapass.notices import notice
from lorapass.runtime.core.op import Op
from lorapass.runtime.kernels.interface import Live
from lorapass.runtime.ops.attention.native import Ranges

# Leaving out less than this gains nothing.
_LEAST_DEAD_SHARE = 0.03
_SHORTEST_GAP = 3
_WORTH_A_NOTICE = 32

# An attention's boolean mask, or None if it is causal, and its number of keys.
MaskAndLength = tuple[Tensor | None, int]


@dataclass(frozen=True)
class LiveTokens(Op):
    """Of `count` tokens: the labelled ones, and those with all that they attend to at any depth.

    `tokens` and `labels` are as in `HeadLoss`. None stands for all tokens. `shortfall` says
    why some linears cannot leave tokens out, which is told once a batch has many to leave.
    A graph that returns logits gives its `attention_mask`: all but padding then counts as labelled.
    """

    ignore_index: int
    shortfall: str = ""

    def __call__(
        self,
        count: int,
        tokens: Tensor,
        labels: Tensor,
        masks: Sequence[MaskAndLength],
        attention_mask: Tensor | None,
    ) -> tuple[Live | None, Live | None]:
        if tokens.shape != labels.shape or not count:
            return None, None
        labelled = torch.zeros(count, dtype=torch.bool, device=labels.device)
        labelled[tokens[labels != self.ignore_index]] = True
        if attention_mask is not None:
            if attention_mask.numel() != count:
                return None, None
            # An encoder's mask may have the shape of the decoder's tokens, which attention tells.
            labelled |= attention_mask.flatten() != 0
            for sight in masks:
                labelled |= _keys_of(torch.ones_like(labelled), *sight)
        if (fewest := _runs_of(labelled)) is None:
            return None, None
        if self.shortfall and count - labelled.sum() >= _WORTH_A_NOTICE:
            notice(f"padding: {self.shortfall}")
        seen = _with_keys(labelled, masks)
        if not torch.equal(seen, _with_keys(seen, masks)):
            # Through a sliding window, each layer reaches further.
            seen = labelled
            for sight in masks:
                seen = seen | _keys_of(torch.ones_like(seen), *sight)
        return fewest, _runs_of(seen)


@dataclass(frozen=True)
class LiveQueries(Op):
    """Gives each dead query an empty range of keys."""

    def __call__(self, ranges: Ranges | None, live: Live | None) -> Ranges | None:
        if ranges is None or live is None or ranges.keys == 1:
            return ranges
        return ranges._replace(bounds=ranges.bounds * live.flags.view(-1, ranges.keys, 1))


def _with_keys(queries: Tensor, masks: Sequence[MaskAndLength]) -> Tensor:
    found = queries
    for sight in masks:
        found = found | _keys_of(queries, *sight)
    return found


def _keys_of(queries: Tensor, mask: Tensor | None, length: int) -> Tensor:
    rows = queries.view(-1, length)
    if mask is None:
        return (rows.flip(1).cumsum(1) > 0).flip(1).flatten()
    # Several times as fast as `any`.
    attended = (mask & rows[:, None, :, None]).view(torch.uint8).amax((1, 2))
    return attended.bool().expand_as(rows).flatten()


def _runs_of(flags: Tensor) -> Live | None:
    edge = flags.new_zeros(1)
    runs = flags.diff(prepend=edge, append=edge).nonzero().view(-1, 2)
    is_gap = runs[1:, 0] - runs[:-1, 1] >= _SHORTEST_GAP
    starts = torch.cat([runs[:1, 0], runs[1:, 0][is_gap]])
    stops = torch.cat([runs[:-1, 1][is_gap], runs[-1:, 1]])
    if (stops - starts).sum() > (1 - _LEAST_DEAD_SHARE) * len(flags):
        return None
    return Live(torch.stack([starts, stops], 1), flags)
