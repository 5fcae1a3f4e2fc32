"""The native library on the threads that torch lends it."""

import ctypes
import os
import threading
import time

import pytest
import torch

from lorapass.runtime.kernels import KernelArgs
from lorapass.runtime.kernels.cpu.threads import connect_threads
from lorapass.runtime.kernels.select import native_kernels
from lorapass.runtime.quant.dense import Dense

WORK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, WORK, ctypes.c_void_p)


@pytest.fixture
def kernel():
    kernel, threads = native_kernels()["portable"], torch.get_num_threads()
    yield kernel
    torch.set_num_threads(threads)
    connect_threads(kernel.library)


def product(kernel, threads):
    """A linear with an adapter, for which the team meets at a barrier."""
    torch.manual_seed(0)
    x, weight, a, b = (torch.randn(n, m) for n, m in ((90, 70), (130, 70), (4, 70), (130, 4)))
    torch.set_num_threads(threads)
    y = torch.full((90, 130), torch.nan)
    kernel.forward(x, [KernelArgs(weight, Dense(130, 70), a=a, b=b)], [y], torch.float32)
    return y


def pool(count, cpu_seconds, last_is_late=0):
    """A `torch_parallel_for` with so many threads, which note the CPU time that they take."""

    def parallel_for(begin, end, grain, work, context):
        def run(first):
            time.sleep(last_is_late if first + piece >= end else 0)
            work(first, min(first + piece, end), context)
            cpu_seconds.append(time.thread_time())

        piece = -(-end // min(count, end // grain))
        threads = [threading.Thread(target=run, args=[first]) for first in range(0, end, piece)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        return 0

    return PARALLEL_FOR(parallel_for)


def test_torchs_threads_do_a_part_of_the_work(kernel):
    own_seconds = {}
    for threads in (1, 4):
        torch.set_num_threads(threads)
        began = time.thread_time()
        kernel.spin(torch.float32, 10**9)
        own_seconds[threads] = time.thread_time() - began
    assert own_seconds[4] < 0.75 * own_seconds[1]


@pytest.mark.parametrize(("asked", "given"), [(7, 3), (5, 1), (3, 8), (11, 7)])
def test_a_team_may_be_smaller_than_was_asked_for(kernel, asked, given):
    alone, members = product(kernel, 1), []
    parallel_for = pool(given, members)
    kernel.library.lorapass_connect_threads(parallel_for, 100)
    assert torch.equal(product(kernel, asked), alone)
    assert len(members) == min(asked, given)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no short sleep, and no quota is read")
def test_a_team_that_outnumbers_the_quota_sleeps_while_it_waits(kernel):
    alone, cpu_seconds = product(kernel, 1), []
    parallel_for = pool(2, cpu_seconds, last_is_late=0.3)
    kernel.library.lorapass_connect_threads(parallel_for, 1)
    assert torch.equal(product(kernel, 2), alone)
    assert max(cpu_seconds) < 0.1
