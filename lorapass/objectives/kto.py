"""Kahneman-Tversky optimization (Ethayarajh et al., 2024).

With an answer's `r = log p - log p_reference`:

    loss = weight * sigmoid(-beta * (r - kl))   if it is desirable
           weight * sigmoid(beta * (r - kl))    if it is not

`kl` is the batch's mean `r` for answers under another row's prompt, at least 0, and a constant.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lorapass.conventions import IGNORED_LABEL
from lorapass.errors import DataError
from lorapass.microbatching.microbatches import Batch
from lorapass.objectives.objective import (
    Objective,
    labelled,
    one_for_each_row,
    real_tokens,
    require_positive,
)


@dataclass(frozen=True)
class KTO(Objective):
    """Learns from single answers. The batch's `desirable` says for each row if its answer is.

    Example:
        loss, metrics = KTO().step(model, {**batch, "desirable": [True, False]}, reference)
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    disable_dropout: bool = True
    needs_reference = True
    is_causal_only = True

    def __post_init__(self) -> None:
        require_positive(self, "beta")
        require_positive(self, "desirable_weight", "undesirable_weight", allows_zero=True)

    def prepare(self, model: nn.Module, batch: Batch, reference: nn.Module | None) -> Batch:
        assert reference is not None
        flags = one_for_each_row(batch, "desirable")
        if others := set(flags.tolist()) - {0, 1}:
            raise DataError(f"'desirable' holds {min(others):g}: each value must be true or false")
        desirable, rows = flags.bool(), _mismatched(batch)
        ratios = (self.logprobs_of(model, rows) - self.logprobs_of(reference, rows)).sum(1)
        return {**batch, "desirable": desirable, "kl": ratios.mean().clamp_min(0)}

    def loss(self, logprobs: Tensor, part: Batch) -> Tensor:
        gains = self._rewards(logprobs, part) - self.beta * part["kl"]
        desirable = self.desirable_weight * (-gains).sigmoid()
        return desirable.where(part["desirable"], self.undesirable_weight * gains.sigmoid())

    def metrics(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        rewards, found = self._rewards(logprobs, batch), {"kl": batch["kl"]}
        for side, rows in (("chosen", batch["desirable"]), ("rejected", ~batch["desirable"])):
            found |= {f"rewards/{side}": rewards[rows], f"logps/{side}": logprobs[rows].sum(1)}
        # Empty, and so left out, if the batch has only one kind.
        found["rewards/margins"] = found["rewards/chosen"][:, None] - found["rewards/rejected"]
        return found

    def _rewards(self, logprobs: Tensor, part: Batch) -> Tensor:
        return self.beta * (logprobs - part["reference"]).sum(1)


def _mismatched(batch: Batch) -> Batch:
    """Each row's prompt with the answer of the row before. An answer starts at its first label."""
    is_real, is_answer = real_tokens(batch), labelled(batch).cumsum(1) > 0
    given = {**batch, "attention_mask": is_real.long()}
    given["labels"] = batch["labels"].where(is_answer, IGNORED_LABEL)
    given.pop("position_ids", None)  # The new rows start at their first token.

    def rearranged(key: str, tokens: Tensor) -> Tensor:
        prompts = [row[kept] for row, kept in zip(tokens, is_real & ~is_answer, strict=True)]
        answers = [row[kept] for row, kept in zip(tokens, is_real & is_answer, strict=True)]
        rows = [torch.cat([prompt, answers[row - 1]]) for row, prompt in enumerate(prompts)]
        return pad_sequence(rows, True, IGNORED_LABEL if key == "labels" else 0)

    # What has no value for each token, such as an image, stays with its prompt.
    by_token = (k for k, v in given.items() if isinstance(v, Tensor) and v.shape == is_real.shape)
    return given | {key: rearranged(key, given[key]) for key in by_token}
