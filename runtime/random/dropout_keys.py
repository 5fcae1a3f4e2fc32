"""Where the masks of adapter dropout come from.

A mask must be the same when a forward pass is recomputed, whoever recomputes it. Every form of
checkpointing restores torch's random state, so a pass is recognised by the seed that it sets there.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lorapass.runtime.random.dropout_hash import Mask
from lorapass.runtime.random.generators import keeping_random_states, seed_generators
from lorapass.runtime.torch_internals import backward_pass_id

_KEY_BITS = 48
# Marks a seed as ours.
_TAG = 0x4C70
_REMEMBERED_PASSES = 2**14


class Rows(NamedTuple):
    """The place of a micro-batch in its whole batch."""

    first: int = 0
    size: int = 1

    def first_token(self, tokens: int) -> int:
        """Where its `tokens` begin among the whole batch's, if all rows have as many."""
        return self.first * tokens // self.size


_PASSES: dict[int, tuple[int, Rows]] = {}


def stable_hash(*values: object) -> int:
    """63 bits that depend on the values alone, in every process."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextlib.contextmanager
def dropout_step(seed: int, step: int, rows: Rows | None = None, stage: int = 0) -> Iterator[None]:
    """Make the adapter masks inside a function of `seed`, `step` and each token's place.

    torch's own dropout differs for each micro-batch and stage. The caller's random state stays.
    """
    mark = _TAG << _KEY_BITS | stable_hash(seed, step, rows, stage) % 2**_KEY_BITS
    _PASSES.pop(mark, None)
    _PASSES[mark] = stable_hash(seed, step), rows or Rows()
    if len(_PASSES) > _REMEMBERED_PASSES:
        del _PASSES[next(iter(_PASSES))]
    with keeping_random_states():
        seed_generators(mark)
        yield


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class StepNumbering:
    """A step that starts from an earlier one's random state is that step again, with its masks."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def number_after(self, latest: int) -> int:
        number = self._numbers.setdefault(draw_seed(), latest + 1)
        if len(self._numbers) > _REMEMBERED_PASSES:
            del self._numbers[next(iter(self._numbers))]
        return number


def is_replaying() -> bool:
    """Whether a checkpoint has restored the random state of a pass, to run a part of it again."""
    return backward_pass_id() >= 0 and torch.initial_seed() in _PASSES


def current_mask(probability: float, salt: int, tokens: int) -> Mask:
    """One site's mask over its `tokens`, which are flattened row by row."""
    known = _PASSES.get(torch.initial_seed())
    # A submodule that is called by itself draws a fresh mask, as torch's dropout would.
    key, rows = known or (draw_seed(), Rows())
    return Mask(probability, stable_hash(key, salt), rows.first_token(tokens))
