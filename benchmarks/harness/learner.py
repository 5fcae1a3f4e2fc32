"""A model under training, and the loop that every contender goes through."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    description: str
    backward: Callable[[Batch], Tensor]  # Forward too; returns the loss.
    clip: Callable[[float], Tensor]
    gradients: Callable[[], dict[str, Tensor]]  # Under the keys of PEFT's files.
    save: Callable[[Path], None]

    def fit(self, batches: Sequence[Batch], on_step: Callable[[float], None]) -> None:
        """Train on the batches, and hand each step's loss to `on_step`."""
        for loss in train(self, batches):
            on_step(loss)


@dataclass(frozen=True)
class TrainerLearner:
    """A contender that brings its own loop."""

    model: nn.Module
    description: str
    fit: Callable[[Sequence[Batch], Callable[[float], None]], None]


def train(
    learner: Learner,
    batches: Iterable[Batch],
    rate_of_step: Callable[[int], float] = lambda step: 2e-4,
    max_grad_norm: float = 1.0,
    weight_decay: float = 0.0,
) -> Iterator[float]:
    """Take one step of fused AdamW for each batch, and yield its loss. Steps count from 1."""
    trainable = [parameter for parameter in learner.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, weight_decay=weight_decay, fused=True)
    for step, batch in enumerate(batches, start=1):
        optimizer.param_groups[0]["lr"] = rate_of_step(step)
        loss = learner.backward(batch)
        learner.clip(max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
