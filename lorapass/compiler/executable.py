"""A rewritten graph as a function, whose lazy logits are right for every token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lorapass.capture.dynamo import has_saved_tensor_hooks
from lorapass.compiler.bf16_imitation import function_of
from lorapass.notices import notice
from lorapass.passes.ir import Program, is_tensor, type_of
from lorapass.runtime.lazy import Deferred, LazyTensor, Recipe
from lorapass.runtime.live_tokens import LiveTokens, Skipping


def executable(program: Program) -> Callable[..., Any]:
    run = function_of(program)
    is_lazy = any(isinstance(node.target, Deferred) for node in program.nodes)
    for node in program.nodes:
        if is_lazy and isinstance(node.target, LiveTokens):
            inputs = program.graph.find_nodes(op="placeholder")
            return _WholeWhenRead(
                run, node.target.skipping, [_may_change(n, program) for n in inputs]
            )
    return run


def _may_change(node: fx.Node, program: Program) -> bool:
    """An optimizer, or whoever fills the batch, may write to it before the logits are read."""
    if not is_tensor(node):
        return False
    return type_of(node).requires_grad or not (type_of(node).is_parameter or node in program.names)


class _WholeWhenRead:
    """Reading the logits of a run that left tokens out runs the graph again, on all of them.

    So that a caller who reads them at each step pays once, the run after a reading leaves none out.
    Nor does a run without gradients, which is mostly made for its logits, or one under a caller's
    checkpoint, which must do the same when it is repeated.
    """

    def __init__(
        self, run: Callable[..., Any], skipping: Skipping, may_change: Sequence[bool]
    ) -> None:
        self._run, self._skipping, self._may_change = run, skipping, may_change
        self._was_read = False

    def __call__(self, *inputs: Any) -> Any:
        random_state = torch.get_rng_state()
        is_plain = torch.is_grad_enabled() and not has_saved_tensor_hooks()
        self._skipping.is_allowed = is_plain and not self._was_read
        self._was_read = False
        results = list(self._run(*inputs))
        for index, lazy in enumerate(results):
            if type(lazy) is not LazyTensor:
                continue
            if self._skipping.has_happened:
                autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
                again = functools.partial(self._run_again, index, random_state, *autocast)
                pairs = zip(inputs, self._may_change, strict=True)
                as_of_now = [value.clone() if changes else value for value, changes in pairs]
                lazy = LazyTensor.of(Recipe(again, as_of_now, lazy.shape, lazy.dtype))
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
