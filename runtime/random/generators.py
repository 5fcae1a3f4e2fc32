"""torch's random generators: the CPU's, and the current GPU's once this process has used one."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def generators_in_use() -> list[torch.Generator]:
    """The generators. Their states are on the host, so reading one does not wait for the GPU."""
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def random_states() -> list[Tensor]:
    return [generator.get_state() for generator in generators_in_use()]


def set_random_states(states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators_in_use(), states, strict=False):
        generator.set_state(state)


def seed_generators(seed: int) -> None:
    for generator in generators_in_use():
        generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_states() -> Iterator[None]:
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)
