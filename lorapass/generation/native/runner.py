"""Runs a native step for one generation: its arena, and the addresses of the model's tensors."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from lorapass.generation.cache.buffers import StepCache
from lorapass.generation.native.slots import Given, Held
from lorapass.generation.native.step import NativeStep, PythonCall, Schedule
from lorapass.generation.prompts import prompt_tree
from lorapass.generation.sources import LENGTH, Cached, Input, State, Window
from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.kernels.by_name import native_family
from lorapass.runtime.kernels.cpu.decoding import Decoding, Tokens, few_rows

_PROMPT_TOKENS_AT_ONCE = 512


class NativeRunner:
    """Runs a `NativeStep` for the sequences of `cache` that have not finished, however many."""

    def __init__(self, step: NativeStep, cache: StepCache) -> None:
        self.step, self._cache = step, cache
        self._family, self._few_rows = native_family(Decoding, step.kernel), few_rows(step.kernel)
        parts = list(zip(step.captured.parts, step.routines, strict=True))
        self._constants = [routine.evaluate_constants(part.sources) for part, routine in parts]
        # By a slot's number, what is outside the arena. Holding a tensor keeps its address valid.
        self._tensors: dict[int, Tensor] = {}
        self._of_cache: dict[int, Cached | Window] = {}
        for first, (part, routine), constants in zip(
            step.first_slots, parts, self._constants, strict=False
        ):
            for number, slot in enumerate(routine.slots, first):
                if isinstance(slot, Held):
                    self._tensors[number] = slot.prepare(constants[slot.node])
                source = part.sources[slot.number] if isinstance(slot, Given) else None
                if isinstance(source, Cached | Window):
                    self._of_cache[number] = source
        slots = np.zeros((step.first_slots[-1], 2), np.int64)
        offsets = [each for part in step.addresses for each in part]
        slots[:, 0], slots[:, 1] = [e or 0 for e in offsets], [e is not None for e in offsets]
        self._slots, self._capacity = torch.from_numpy(slots), -1
        self._order = torch.arange(cache.sequences)
        self._whole_arena = _new_arena(cache.sequences, step.row_bytes)
        self._arena = self._whole_arena[:0]

    def select(self, sequences: Tensor, states: Mapping[State, Tensor]) -> None:
        """From now on, run these `sequences`, whose recurrent states these are."""
        self._tokens = torch.stack([sequences, *[torch.ones_like(sequences)] * 2], 1)
        self._starts = self._cache.starts[sequences]
        if len(self._arena) != len(sequences):
            self._arena = arena = self._whole_arena[: len(sequences)]
            self._view = functools.cache(functools.partial(self.step.view, arena=arena))
            self._calls: list[Callable[[Tokens], None]] | None = None
        for state, values in states.items():
            self._view(state).copy_(values)

    def states(self) -> dict[State, Tensor]:
        return {state: self._view(state) for state in self.step.captured.states}

    def decode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits after one more token of each row. The cache must have room for it."""
        step, length = self.step, self._cache.length
        for name, values in inputs.items():
            self._view(Input(name)).copy_(values)
        if step.captured.reads_length:
            self._view(LENGTH).fill_(length)
        self._tokens[:, 2] = length - self._starts
        if self._calls is None:
            self._calls = self._bound(step.schedule(len(self._arena) > self._few_rows), self._arena)
        self._run(self._calls, self._tokens, self._order)
        return self._view(step.captured.logits).clone()

    def prefill(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits after many tokens of every sequence. Each distinct token is a row."""
        step, cache = self.step, self._cache
        numbers = [
            each.movedim(-1, 1).reshape(len(each), each.shape[-1], -1) for each in inputs.values()
        ]
        tree = prompt_tree(torch.cat(numbers, 2).numpy(), cache.starts.numpy(), cache.length)
        order, tokens, columns, lasts = map(torch.from_numpy, tree)
        pieces = ceil_div(len(tokens), _PROMPT_TOKENS_AT_ONCE)
        spans = torch.arange(len(tokens)).chunk(pieces)
        whole = _new_arena(len(spans[0]), step.body_bytes)
        for span in spans:
            arena, first = whole[: len(span)], int(span[0])
            for name, values in inputs.items():
                taken = values[order[tokens[span, 0]], ..., columns[span]]
                step.view(Input(name), arena).copy_(taken[..., None])
            body = step.schedule(len(span) > self._few_rows, tail=False)
            self._run(self._bound(body, arena), tokens[span], order)
            ends_here = (lasts >= first) & (lasts < first + len(span))
            self._arena[ends_here, : step.body_bytes] = arena[lasts[ends_here] - first]
        # Only a row's last token needs the rest: the last layer's attention and MLP, and the head.
        self._tokens[:, 2] = tokens[lasts, 2]
        tail = step.schedule(len(self._arena) > self._few_rows, body=False)
        self._run(self._bound(tail, self._arena), self._tokens, self._order)
        return self._view(step.captured.logits).clone()

    def _bound(self, schedule: Schedule, arena: Tensor) -> list[Callable[[Tokens], None]]:
        def bind(call: Tensor | PythonCall) -> Callable[[Tokens], None]:
            if isinstance(call, Tensor):
                return lambda at: family.run(call, slots, arena, at, step.scratch)
            run = call.op.bind(arena, step.addresses[call.part], self._constants[call.part])
            return lambda at: run()

        step, family, slots = self.step, self._family, self._slots
        return [bind(call) for call in schedule]

    def _run(self, calls: list[Callable[[Tokens], None]], tokens: Tensor, order: Tensor) -> None:
        cache = self._cache
        if cache.capacity != self._capacity:
            self._find_addresses()
        at = Tokens(tokens, order, cache.starts, cache.key_mask, cache.capacity, cache.dtype)
        for call in calls:
            call(at)

    def _find_addresses(self) -> None:
        cache, self._capacity = self._cache, self._cache.capacity
        for number, source in self._of_cache.items():
            self._tensors[number] = (
                source.firsts(cache.capacity)
                if isinstance(source, Window)
                else cache.buffers[source]
            )
        self._slots.numpy()[list(self._tensors), 0] = [e.data_ptr() for e in self._tensors.values()]


def _new_arena(rows: int, row_bytes: int) -> Tensor:
    return torch.empty(rows, row_bytes, dtype=torch.uint8, device="cpu")
