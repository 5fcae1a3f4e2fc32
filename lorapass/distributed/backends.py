"""Which backend carries what: gloo the host's tensors and objects, and NCCL those of GPUs."""

import datetime
import functools
import os

import torch
import torch.distributed as dist

from lorapass.runtime.transports.failures import timeout_seconds


def timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=timeout_seconds())


def own_group(partition: list[list[int]]) -> dist.ProcessGroup:
    """A collective call that makes a group of each list of ranks. Returns this rank's."""
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        # NCCL connects at the first GPU tensor, so a run on the CPU never touches a GPU.
        backend = "cpu:gloo,cuda:nccl"
        # Otherwise its kernels queue behind the matmuls that they should overlap.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    group, _ = dist.new_subgroups_by_enumeration(partition, timeout(), backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def host_group() -> dist.ProcessGroup | None:
    """All ranks, for the host's tensors. None, the default group, unless that has only NCCL."""
    return _host_group(dist.group.WORLD)


@functools.cache
def _host_group(world: dist.ProcessGroup) -> dist.ProcessGroup | None:
    if "cpu:" in dist.get_backend_config(world):
        return None
    group = dist.new_group(timeout=timeout(), backend="gloo")
    assert isinstance(group, dist.ProcessGroup)
    return group
