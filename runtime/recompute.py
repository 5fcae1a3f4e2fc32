"""Activation checkpointing as an op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.checkpoint import checkpoint

from lorapass.runtime.op import Op


@dataclass(frozen=True)
class Recomputed(Op):
    """Runs `body` now, keeping only its inputs, and again when backward reaches it.

    While `is_wanted` says no, `body` runs once, as if it were not wrapped.
    """

    body: Any
    is_wanted: Callable[[], bool] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self.is_wanted is not None and not self.is_wanted():
            return self.body(*inputs)
        return checkpoint(self.body, *inputs, use_reentrant=False)
