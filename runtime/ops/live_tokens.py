"""The tokens of a batch that its loss can depend on. Kernels may leave out the others."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorapass.notices import notice
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.interface import Live
from lorapass.runtime.tokens.layout import TokenLayout
from lorapass.runtime.tokens.mask import AttentionMask

# Leaving out less than this gains nothing.
_LEAST_DEAD_SHARE = 0.03
_SHORTEST_GAP = 3
_WORTH_A_NOTICE = 32


@dataclass(frozen=True)
class LiveTokens(Op):
    """Two layouts of `count` tokens, for the linears after the last attention and before it.

    In the first the labelled tokens are live, in the second also all that they attend to at any
    depth. `tokens` and `labels` are as in `HeadLoss`. The attentions on the way have the layouts
    `masked`, or are causal over `causal_lengths`. A graph that returns logits gives its
    `attention_mask`: all but padding then counts as labelled.

    `shortfall` says why some linears cannot leave tokens out, which is told once a batch has many
    to leave.
    """

    ignore_index: int
    shortfall: str = ""
    traits = Trait.METADATA | Trait.RUNS_ONCE

    def __call__(
        self,
        count: int,
        tokens: Tensor,
        labels: Tensor,
        masked: Sequence[TokenLayout],
        causal_lengths: Sequence[int],
        attention_mask: Tensor | None,
    ) -> tuple[TokenLayout, TokenLayout]:
        all_live = TokenLayout((count,)), TokenLayout((count,))
        if tokens.shape != labels.shape or not count:
            return all_live
        masks = [layout.mask for layout in masked if layout.mask is not None]
        masks += [AttentionMask.causal(count // length, length) for length in causal_lengths]
        labelled = torch.zeros(count, dtype=torch.bool, device=labels.device)
        labelled[tokens[labels != self.ignore_index]] = True
        if attention_mask is not None:
            if attention_mask.numel() != count:
                return all_live
            # An encoder's mask may have the shape of the decoder's tokens, which attention tells.
            labelled |= attention_mask.flatten() != 0
            labelled |= _keys_seen_by(torch.ones_like(labelled), masks)
        if (fewest := _runs_of(labelled)) is None:
            return all_live
        if self.shortfall and count - labelled.sum() >= _WORTH_A_NOTICE:
            advice = "Batches whose rows have similar lengths have less padding."
            notice(f"padding still costs time, since {self.shortfall}. {advice}")
        seen = labelled | _keys_seen_by(labelled, masks)
        if (_keys_seen_by(seen, masks) & ~seen).any():
            # Through a sliding window, each layer reaches further.
            seen = labelled | _keys_seen_by(torch.ones_like(seen), masks)
        return TokenLayout((count,), live=fewest), TokenLayout((count,), live=_runs_of(seen))

    def result_type(self, call: Call) -> tuple[None, None]:
        return None, None


@dataclass(frozen=True)
class LiveQueries(Op):
    """An attention's `layout`, in which only the tokens are live that are so in `needed`."""

    traits = Trait.METADATA

    def __call__(self, layout: TokenLayout, needed: TokenLayout) -> TokenLayout:
        return layout if needed.live is None else dataclasses.replace(layout, live=needed.live)


def _keys_seen_by(queries: Tensor, masks: Sequence[AttentionMask]) -> Tensor:
    """Flags for the tokens that a flagged one sees under any of the `masks`."""
    seen = torch.zeros_like(queries)
    for mask in masks:
        seen |= mask.keys_seen_by(queries.view(mask.rows, mask.queries)).flatten()
    return seen


def _runs_of(flags: Tensor) -> Live | None:
    """The flagged tokens as runs, with short gaps filled. None if those leave too little out."""
    edge = flags.new_zeros(1)
    runs = flags.diff(prepend=edge, append=edge).nonzero().view(-1, 2)
    is_gap = runs[1:, 0] - runs[:-1, 1] >= _SHORTEST_GAP
    starts = torch.cat([runs[:1, 0], runs[1:, 0][is_gap]])
    stops = torch.cat([runs[:-1, 1][is_gap], runs[-1:, 1]])
    if (stops - starts).sum() > (1 - _LEAST_DEAD_SHARE) * len(flags):
        return None
    return Live(torch.stack([starts, stops], 1), flags)
