"""Activation checkpointing as an op."""

from dataclasses import dataclass
from typing import Any

from torch.utils.checkpoint import checkpoint

from lorapass.runtime.op import Op


@dataclass(frozen=True)
class Recomputed(Op):
    """Runs `body` now, keeping only its inputs, and again when backward reaches it."""

    body: Any

    def __call__(self, *inputs: Any) -> Any:
        return checkpoint(self.body, *inputs, use_reentrant=False)
