"""One call of `generate`: stands in for the model's `forward`, with the compiled step behind it."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lorapass.generation.cache import lending
from lorapass.generation.cache.buffers import StepCache
from lorapass.generation.cache.layers import (
    check_cache,
    has_states,
    is_recurrent,
    length_of,
    states_in,
    tensor_at,
)
from lorapass.generation.calls import ModelCall
from lorapass.generation.graph_runner import GraphRunner
from lorapass.generation.native.runner import NativeRunner
from lorapass.generation.native.step import NativeStep
from lorapass.generation.steps import Step, Steps
from lorapass.generation.unsupported import UnsupportedError, tell_uncompiled
from lorapass.runtime.kernels.products import without_autograd_or_autocast

# Compiling takes as long as a few untraced steps.
_FEWEST_TOKENS_TO_COMPILE = 4
# torch's attention is the faster one for longer prompts, unless they have much in common.
_LONG_PROMPT = 2048


class Session:
    """The state of one generation: its runner, its buffers and the cache that it has borrowed.

    `untraced` is the model's own `forward`, which takes whatever the step cannot. Autocast applies
    to that alone. The step runs without it, and so is at least as precise.

    Attributes:
        most_tokens: The length at which the generation ends at the latest, if that is known.
        new_tokens: The most tokens that it adds.
        is_finished: For each row, whether nobody will look at its logits again.
    """

    def __init__(self, steps: Steps, untraced: Callable[..., Any], device: torch.device) -> None:
        self.most_tokens: int | None = None
        self.new_tokens: float = math.inf
        self.is_finished: Tensor | None = None
        self._steps, self._untraced, self._device = steps, untraced, device
        if torch.is_autocast_enabled(device.type):
            self._untraced = torch.autocast(device.type)(untraced)
        self._has_begun = False
        self._cache: Any = None
        self._runner: Any = None
        self._buffers: Any = None
        self._kind: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with without_autograd_or_autocast(self._device):
                output = self._compiled(ModelCall.of(args, kwargs))
        except UnsupportedError as error:
            # A prompt may have pictures, say, which the steps after it do not.
            if self._has_begun:
                tell_uncompiled(str(error))
            output = None
        self._has_begun = True
        return self._untraced(*args, **kwargs) if output is None else output

    def close(self, is_cache_seen: bool) -> None:
        """End the loan of the cache, which is brought up to date only if it `is_cache_seen`."""
        (lending.recall if is_cache_seen else lending.end_loan)(self._cache)
        self._runner = self._buffers = self._cache = None

    def _compiled(self, call: ModelCall) -> Any:
        """The model's output, or None if this call is better left to its own `forward`."""
        self._cache = call.cache if self._cache is None else self._cache
        if call.cache is not self._cache:
            raise UnsupportedError("the model is called with a second cache")
        if lending.is_lent(call.cache) and self._continues(call):
            return self._decode(call)
        lending.recall(call.cache)
        check_cache(call.cache)
        layers, (rows, tokens) = call.cache.layers, call.shape
        if call.mask is not None and not call.mask[:, -1].all():
            return None
        if tokens > 1 and call.settings.get("logits_to_keep") != 1:
            raise UnsupportedError("several tokens are scored at once, as in assisted decoding")
        is_new = not (length_of(layers) or has_states(layers))
        if is_new and is_recurrent(layers):  # Only a prompt tells what states there are.
            return self._prefill_untraced(call)
        if (step := self._step_for(call, rows)) is None:
            return None
        if is_new and step.captured.tells_prompts_apart:
            return self._prefill_untraced(call)
        if tokens == 1:
            self._borrow(step, call)
            return self._decode(call)
        if step.takes_prompts and (tokens <= _LONG_PROMPT or rows > 1):
            self._borrow(step, call)
            if self._buffers.key_mask is None:
                return self._output(call, self._runner.prefill(call.inputs))
            lending.end_loan(call.cache)
        return self._prefill_untraced(call) if is_new else None

    def _step_for(self, call: ModelCall, rows: int) -> Step | None:
        return self._steps.get(call, rows, may_compile=self.new_tokens >= _FEWEST_TOKENS_TO_COMPILE)

    def _prefill_untraced(self, call: ModelCall) -> Any:
        """The output for a new cache, with equal rows computed once. None if there are none."""
        parts = [*call.inputs.values(), *([] if call.mask is None else [call.mask])]
        numbers = torch.cat([each.flatten(1).long() for each in parts], 1)
        distinct, kinds = numbers.unique(dim=0, return_inverse=True)
        is_worth_it = len(distinct) < len(numbers) and self.new_tokens >= _FEWEST_TOKENS_TO_COMPILE
        if not is_worth_it or states_in(call.cache.layers):  # Those are for all its rows.
            return None
        examples = kinds.new_empty(len(distinct))
        examples[kinds] = torch.arange(len(kinds), device=kinds.device)
        few = call.of_rows(examples, copy.deepcopy(call.cache))
        output = self._untraced(**few.arguments())
        # Having a step proves that the model keeps nothing of its rows outside the cache.
        if (step := self._step_for(few, len(kinds))) is None:
            return None
        few.cache.reorder_cache(kinds)
        call.cache.layers[:] = few.cache.layers
        fields = {"logits": output.logits[kinds], step.captured.cache_field: call.cache}
        return step.captured.output_class(**fields)

    def _borrow(self, step: Step, call: ModelCall) -> None:
        """Take over what is in transformers' cache."""
        layers, (rows, tokens) = call.cache.layers, call.shape
        length = length_of(layers)
        if call.mask is not None and step.captured.cached and call.mask.shape[1] != length + tokens:
            raise UnsupportedError("its attention_mask is not as long as its cache")
        counts = step.captured.reads_length and "position_ids" not in call.inputs
        if counts and call.mask is not None and not call.mask.all():
            raise UnsupportedError("the model counts positions by itself, and the rows are padded")
        if self._runner is None or self._runner.step is not step or self._buffers.sequences != rows:
            self._buffers = self._new_buffers(step, call)
            runner: Any = NativeRunner if isinstance(step, NativeStep) else GraphRunner
            self._runner = runner(step, self._buffers)
        self._buffers.load(layers, length, call.mask, tokens)
        self._sequences = torch.arange(rows)
        self._runner.select(self._sequences, states_in(layers))
        self._kind, self._mask, self._first = call.kind, call.mask, length
        lending.lend(call.cache, self._give_back, lambda: self._buffers.length - self._first)

    def _new_buffers(self, step: Step, call: ModelCall) -> StepCache:
        heads = step.captured.cached
        dtype = next((each.dtype for each in heads.values()), torch.float32)
        if isinstance(step, NativeStep) and dtype != torch.bfloat16:
            dtype = torch.float32
        device = call.inputs["input_ids"].device
        return StepCache(heads, call.shape[0], dtype, device, self.most_tokens)

    def _give_back(self) -> None:
        with without_autograd_or_autocast(self._device):
            self._buffers.store(self._cache, self._first)
        layers, steps = self._cache.layers, self._buffers.length - self._first
        for state, values in self._runner.states().items():
            target = tensor_at(layers, state)
            target[self._sequences.to(target.device)] = values.to(target.dtype)
        for counter, increment in self._runner.step.captured.increments.items():
            tensor_at(layers, counter).add_(increment * steps)

    def _continues(self, call: ModelCall) -> bool:
        """Whether it adds one token to each row of the call before."""
        if call.shape != (self._buffers.sequences, 1) or call.kind != self._kind:
            return False
        if call.mask is None or self._mask is None:
            return call.mask is self._mask
        return torch.equal(call.mask, torch.nn.functional.pad(self._mask, (0, 1), value=1))

    def _decode(self, call: ModelCall) -> Any:
        self._drop_finished(call)
        self._buffers.reserve(self._buffers.length + 1)
        if len(self._sequences) == call.shape[0]:
            return self._output(call, self._runner.decode(call.inputs))
        rows = self._sequences.to(self._buffers.device)
        some = self._runner.decode({name: each[rows] for name, each in call.inputs.items()})
        logits = some.new_zeros(call.shape[0], *some.shape[1:])
        return self._output(call, logits.index_copy_(0, rows, some))

    def _drop_finished(self, call: ModelCall) -> None:
        if self.is_finished is None or len(self.is_finished) != call.shape[0]:
            return
        is_finished = self.is_finished.cpu()[self._sequences]
        count, runner = len(is_finished), self._runner
        left = max(count - int(is_finished.sum()), 1)
        if isinstance(runner, GraphRunner):  # Its graphs are for one number of rows.
            left = (count + 1) // 2 if left <= count // 2 else count
        if left == count:
            return
        kept = is_finished.int().argsort(stable=True)[:left].sort().values
        states = {state: each[kept.to(each.device)] for state, each in runner.states().items()}
        if isinstance(runner, GraphRunner):
            step: Any = self._steps.get(call, left)
            self._runner = GraphRunner(step, self._buffers)
        self._sequences = self._sequences[kept]
        self._runner.select(self._sequences, states)

    def _output(self, call: ModelCall, logits: Tensor) -> Any:
        self._buffers.length += call.shape[1]
        self._mask, captured = call.mask, self._runner.step.captured
        return captured.output_class(**{"logits": logits, captured.cache_field: call.cache})
