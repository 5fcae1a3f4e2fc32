"""Where the keys of adapter dropout come from.

A key must be the same when a forward pass is recomputed, whoever recomputes it. Every form of
checkpointing restores torch's random state, so the step's key travels there, as its seed.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch

_KEY_BITS = 48
# Marks a seed as ours.
_TAG = 0x4C70


def stable_hash(*values: object) -> int:
    """63 bits that depend on the values alone, in every process."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextlib.contextmanager
def dropout_step(seed: int, step: int) -> Iterator[None]:
    """Make the masks inside a function of `seed` and `step`. The caller's random state stays."""
    with torch.random.fork_rng(devices=[]):
        key = stable_hash(seed, step) % 2**_KEY_BITS
        torch.default_generator.manual_seed(_TAG << _KEY_BITS | key)
        yield


def mask_key(salt: int) -> int:
    """The key of one site's mask in the current step."""
    seed = torch.initial_seed()
    if seed >> _KEY_BITS != _TAG:
        # A submodule was called by itself: it draws a fresh mask, as torch's dropout would.
        seed = int(torch.randint(2**62, ()))
    return stable_hash(seed, salt)
