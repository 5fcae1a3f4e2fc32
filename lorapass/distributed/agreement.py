"""Checks that the ranks are doing the same thing, before a difference can corrupt or hang them."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorapass.distributed.backends import host_group
from lorapass.errors import DataError, LorapassError
from lorapass.runtime.memory.host_copies import on_host
from lorapass.runtime.random.dropout_keys import stable_hash
from lorapass.runtime.random.generators import random_states, set_random_states
from lorapass.runtime.torch_internals import keystr, tree_flatten_with_path
from lorapass.runtime.transports.failures import explaining_lost_ranks


def require_same(
    what: str,
    facts: Mapping[str, Any],
    error: type[LorapassError],
    group: dist.ProcessGroup | None = None,
) -> None:
    """Raise on every rank unless all have the same `facts`."""
    first, *others = from_everyone((dist.get_rank(), dict(facts)), group)
    for rank, theirs in others:
        for key in {**first[1], **theirs}:
            if first[1].get(key) != theirs.get(key):
                raise error(
                    f"the ranks have different {what}: {key} is {first[1].get(key, 'absent')} on "
                    f"rank {first[0]} and {theirs.get(key, 'absent')} on rank {rank}"
                )


def agree_on_call(inputs: Any, training: bool, group: dist.ProcessGroup | None = None) -> None:
    """Require the same inputs and modes. Every rank then has the first one's random state."""
    leaves, _ = tree_flatten_with_path(inputs)
    tensors = {keystr(path).strip("[']"): t for path, t in leaves if isinstance(t, Tensor)}
    group = group or host_group()
    shapes = {f"the shape of {name}": list(tensor.shape) for name, tensor in tensors.items()}
    # Floats that each rank has computed may differ in their last bits.
    exact = {name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()}
    copies = on_host(*exact.values())
    facts = {
        **shapes,
        **{f"the checksum of {name}": _checksum(t) for name, t in zip(exact, copies, strict=True)},
        "training mode": training,
        "gradient mode": torch.is_grad_enabled(),
    }
    states = random_states()
    own = torch.tensor([stable_hash(sorted(facts.items())), _checksum(torch.cat(states))])
    everyone = own.new_empty(dist.get_world_size(group), len(own))
    with explaining_lost_ranks():
        dist.all_gather(list(everyone), own, group)
    same_facts, same_random_state = (everyone == own).all(0)
    if not same_facts:
        require_same("batches", facts, DataError, group)
    if not same_random_state:
        set_random_states(from_everyone(states, group)[0])


@contextlib.contextmanager
def failing_together(is_distributed: bool) -> Iterator[None]:
    """A barrier at the block's end, at which one rank's refusal is raised on all."""
    failure = None
    try:
        yield
    except LorapassError as error:
        failure = error
    failures = from_everyone(failure, None) if is_distributed else []
    if failure := failure or next(filter(None, failures), None):
        raise failure


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().numpy().tobytes())


def from_everyone(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    with explaining_lost_ranks():
        dist.all_gather_object(values, value, group or host_group())
    return values
