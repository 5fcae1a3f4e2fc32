"""A rewritten graph as a function, whose lazy logits are right for every token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lorapass.notices import notice
from lorapass.runtime.lazy import LazyTensor, Recipe
from lorapass.runtime.live_tokens import LiveTokens, Skipping


def executable(module: fx.GraphModule, graph: fx.Graph) -> Callable[..., Any]:
    run = fx.GraphModule(module, graph).forward
    for node in graph.nodes:
        if isinstance(node.target, LiveTokens):
            return _WholeWhenRead(run, node.target.skipping)
    return run


class _WholeWhenRead:
    """Reading the logits of a run that left tokens out runs the graph again, on all of them.

    So that a caller who reads them at each step pays once, the run after a reading leaves none out.
    Nor does a run without gradients, which is mostly made for its logits.
    """

    def __init__(self, run: Callable[..., Any], skipping: Skipping) -> None:
        self._run, self._skipping = run, skipping
        self._was_read = False

    def __call__(self, *inputs: Any) -> Any:
        random_state = torch.get_rng_state()
        self._skipping.is_allowed = torch.is_grad_enabled() and not self._was_read
        self._was_read = False
        results = list(self._run(*inputs))
        for index, lazy in enumerate(results):
            if type(lazy) is not LazyTensor:
                continue
            if self._skipping.has_happened:
                autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
                again = functools.partial(self._run_again, index, random_state, *autocast)
                lazy = LazyTensor.of(Recipe(again, _as_of_now(inputs), lazy.shape, lazy.dtype))
                results[index] = lazy
            lazy.recipe.compute = functools.partial(self._reading, lazy.recipe.compute)
        return tuple(results)

    def _reading(self, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
        self._was_read = True
        return compute(*inputs)

    def _run_again(
        self, index: int, random_state: Tensor, casts: bool, dtype: torch.dtype, *inputs: Any
    ) -> Tensor:
        notice("logits are read, so the model runs again on the tokens that the loss did not need")
        self._skipping.is_allowed = False
        torch.set_rng_state(random_state)
        with torch.autocast("cpu", dtype, casts):
            return self._run(*inputs)[index].recipe.value


def _as_of_now(inputs: Sequence[Any]) -> list[Any]:
    """An optimizer, or whoever fills the batch, may write to them before the logits are read."""
    return [value.clone() if _may_change(value) else value for value in inputs]


def _may_change(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    is_weight = isinstance(value, nn.Parameter) or value.dtype == torch.uint8
    return value.requires_grad or not is_weight
