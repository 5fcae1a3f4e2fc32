"""Run a function in real processes, with the variables that torchrun would set."""

import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

import torch.distributed as dist

_DEADLINE_SECONDS = 400
_CONTEXT = multiprocessing.get_context("forkserver")


def preload(module):
    """Name what is imported once for all ranks, before the first is started."""
    _CONTEXT.set_forkserver_preload([module])


preload("tests.support.warm_ranks")


def run_ranks(count, function, *args, may_die=(), seconds=_DEADLINE_SECONDS, **kwargs):
    """Each rank's result. The first failure ends the others, and is raised."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {
        **{name: value for name, value in os.environ.items() if name.startswith("LORAPASS_")},
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    processes, waiting, results = [], {}, [None] * count
    try:
        for rank in range(count):
            reader, writer = _CONTEXT.Pipe(duplex=False)
            job = (writer, {**variables, "RANK": str(rank)}, function, args, kwargs)
            processes.append(_CONTEXT.Process(target=_main, args=job, daemon=True))
            processes[-1].start()
            writer.close()
            waiting[reader] = rank
        deadline = time.monotonic() + seconds
        while set(waiting.values()) - set(may_die):
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for reader in ready:
                rank = waiting.pop(reader)
                try:
                    failure, results[rank] = reader.recv()
                except EOFError:
                    failure = None if rank in may_die else "it died"
                assert failure is None, f"rank {rank}: {failure}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def _main(writer, variables, function, args, kwargs):
    os.environ.update(variables)
    try:
        writer.send((None, function(*args, **kwargs)))
    except BaseException:
        writer.send((traceback.format_exc(limit=-14), None))
    # Its peers may still be reading what it has sent.
    time.sleep(_DEADLINE_SECONDS)
