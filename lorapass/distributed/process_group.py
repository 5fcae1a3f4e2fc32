"""Starts the process group so that torchrun can restart it."""

import datetime

import torch.distributed as dist

_ATTEMPT_KEY = "lorapass/attempt"


def start_process_group(timeout: datetime.timedelta) -> None:
    """Start the default process group, on gloo, with keys of its own in torchrun's store.

    torchrun keeps its store over a restart, where gloo would find the dead ranks' addresses.
    So each attempt has a prefix. It is counted in the store, as hosts count restarts differently.
    """
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    attempt = store.add(_ATTEMPT_KEY, 0)
    own_keys = dist.PrefixStore(f"{_ATTEMPT_KEY}/{attempt}", store)
    try:
        dist.init_process_group(
            "gloo", store=own_keys, rank=rank, world_size=ranks, timeout=timeout
        )
    finally:
        # Every rank has read the number by now, or else the attempt has failed.
        store.compare_set(_ATTEMPT_KEY, str(attempt), str(attempt + 1))
