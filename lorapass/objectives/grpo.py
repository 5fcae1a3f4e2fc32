"""Group relative policy optimization (Shao et al., 2024), with TRL's default loss, that of DAPO.

An answer's advantage `A` is its reward, standardized among the answers to its prompt. With
`ratio = p / p_sampled` and `d = log p_reference - log p`, the loss is the mean over all tokens of

    -min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A) + beta * ratio * (exp(d) - d - 1)
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapass.errors import DataError, PlanError
from lorapass.microbatching.microbatches import Batch
from lorapass.objectives.objective import Objective, labelled, one_for_each_row, require_positive

_LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class GRPO(Objective):
    """Learns from the `rewards` of sampled answers: `generations` consecutive rows for each prompt.

    For more than one step on the same answers, put their first `logprobs` under `sampled`.

    Example:
        loss, metrics = GRPO(generations=8).step(model, {**batch, "rewards": rewards})
    """

    generations: int = 8
    beta: float = 0.0
    temperature: float = 1.0
    epsilon: float = 0.2
    statistics = ("entropy",)
    is_causal_only = True

    def __post_init__(self) -> None:
        if type(self.generations) is not int or self.generations < 2:
            raise PlanError(f"generations={self.generations!r} is invalid: it must be at least 2")
        require_positive(self, "temperature")
        require_positive(self, "beta", "epsilon", allows_zero=True)

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    @property
    def rows_per_example(self) -> int:
        return self.generations

    def prepare(self, model: nn.Module, batch: Batch, reference: nn.Module | None) -> Batch:
        rewards = one_for_each_row(batch, "rewards")
        sampled = batch.get("sampled", batch["labels"])
        if not isinstance(sampled, Tensor) or sampled.shape != batch["labels"].shape:
            raise DataError("'sampled' must be a tensor shaped like the labels, as logprobs gives")
        groups = rewards.view(-1, self.generations)
        deviations, means = torch.std_mean(groups, 1, keepdim=True)
        advantages = ((groups - means) / (deviations + _LEAST_DEVIATION)).view(-1, 1)
        answer = labelled(batch)
        weights = answer * len(answer) / answer.sum().clamp_min(1)
        return {**batch, "rewards": rewards, "advantages": advantages, "weights": weights}

    def loss(self, logprobs: Tensor, part: Batch) -> Tensor:
        ratios, advantages = _ratios(logprobs, part), part["advantages"]
        clipped = ratios.clamp(1 - self.epsilon, 1 + self.epsilon)
        losses = -torch.minimum(ratios * advantages, clipped * advantages)
        if self.beta:
            losses = losses + self.beta * _divergences(logprobs, part)
        return (losses * part["weights"]).sum(1)

    def metrics(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        rewards, answer = batch["rewards"], labelled(batch)
        excess = (_ratios(logprobs, batch) - 1) * batch["advantages"].sign()
        return {
            "reward": rewards,
            "reward_std": rewards.std(),
            "frac_reward_zero_std": rewards.view(-1, self.generations).std(1) < 1e-8,
            "completions/mean_length": answer.sum(1),
            "entropy": batch["entropy"][answer],
            "clip_ratio/region_mean": excess[answer] > self.epsilon,
            **({"kl": _divergences(logprobs, batch)[answer]} if self.beta else {}),
        }


def _ratios(logprobs: Tensor, part: Batch) -> Tensor:
    return (logprobs - part.get("sampled", logprobs).detach()).exp()


def _divergences(logprobs: Tensor, part: Batch) -> Tensor:
    """An estimate of the KL divergence from the reference, whose gradient has no bias."""
    differences = part["reference"] - logprobs
    return (differences.expm1() - differences) * _ratios(logprobs, part)
