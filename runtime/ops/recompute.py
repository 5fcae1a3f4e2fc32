"""Activation checkpointing as an op."""

import contextlib
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.checkpoint import checkpoint

from lorapass.runtime.core.op import Op
from lorapass.runtime.core.traits import Trait

# Whether a region is running again, only for what its ops save.
is_rerun = contextvars.ContextVar("is_rerun", default=False)


@dataclass(frozen=True)
class Recomputed(Op):
    """A region: it runs `body` now, keeping only its inputs, and again when backward reaches it.

    While `is_wanted` says no, `body` runs once, as if it were not wrapped.
    """

    body: Any
    is_wanted: Callable[[], bool] | None = None
    traits = Trait.REGION
    subgraph_field = "body"

    def __call__(self, *inputs: Any) -> Any:
        if self.is_wanted is not None and not self.is_wanted():
            return self.body(*inputs)
        return checkpoint(self.body, *inputs, use_reentrant=False, context_fn=_contexts)


class _Rerun:
    """The context of a second run. It can be entered for each of several backward passes."""

    def __enter__(self) -> None:
        self._token = is_rerun.set(True)

    def __exit__(self, *failure: object) -> None:
        is_rerun.reset(self._token)


def _contexts() -> tuple[Any, Any]:
    return contextlib.nullcontext(), _Rerun()
