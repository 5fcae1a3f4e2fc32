"""Runs a captured step as its graphs: on a GPU, and wherever there is no native kernel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorapass.compiler.executable import executable
from lorapass.generation.cache.attention import CachedHeads, Seen
from lorapass.generation.cache.buffers import StepCache
from lorapass.generation.capturing.step import CapturedStep
from lorapass.generation.sources import LENGTH, Input, Source, State, Window


class GraphStep:
    """A captured step with a function for each part. It runs as many rows as were recorded."""

    takes_prompts = False

    def __init__(self, captured: CapturedStep) -> None:
        self.captured = captured
        programs = {id(part.program): part.program for part in captured.parts}
        functions = {key: executable(program) for key, program in programs.items()}
        self.functions = [functions[id(part.program)] for part in captured.parts]


class GraphRunner:
    """Runs a `GraphStep` for one generation. Its rows are some sequences of `cache`."""

    def __init__(self, step: GraphStep, cache: StepCache) -> None:
        self.step, self._cache = step, cache
        self._values: dict[Source, Any] = {each: each.read() for each in step.captured.constants}

    def select(self, sequences: Tensor, states: Mapping[State, Tensor]) -> None:
        """From now on, run these `sequences`, whose recurrent states these are."""
        cache = self._cache
        self._sequences = sequences
        self._rows = (
            slice(None) if len(sequences) == cache.sequences else sequences.to(cache.device)
        )
        self._values.update({state: values.clone() for state, values in states.items()})

    def states(self) -> dict[State, Tensor]:
        return {state: self._values[state] for state in self.step.captured.states}

    def decode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits after one more token of each row. The cache must have room for it."""
        captured, cache, values = self.step.captured, self._cache, dict(self._values)
        values.update({Input(name): each for name, each in inputs.items()})
        values[LENGTH] = torch.full((), cache.length, device=cache.device)
        values.update({window: self._seen(window) for window in captured.windows})
        for cached in captured.cached:
            values[cached] = CachedHeads(cache.filled(cached, end=cache.length + 1), self._rows)
        for (_, sources, results), function in zip(
            captured.parts, self.step.functions, strict=True
        ):
            values.update(zip(results, function(*map(values.__getitem__, sources)), strict=True))
        return values[captured.logits]

    def _seen(self, window: Window) -> Seen:
        """It is worked out on the host, so that the device is never waited for."""
        cache = self._cache
        starts = cache.starts[self._sequences]
        firsts = starts + window.firsts(cache.capacity)[cache.length - starts]
        first = int(firsts.min())
        mask = torch.arange(first, cache.length + 1) >= firsts[:, None]
        if cache.key_mask is not None:
            mask &= cache.key_mask[self._sequences, first : cache.length + 1]
        return Seen(first, None if mask.all() else mask[:, None, None].to(cache.device))
