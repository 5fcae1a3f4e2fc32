"""Where one step's time goes on the GPU."""

import collections
import sys
import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_KERNELS_SHOWN, _NAME_WIDTH = 30, 110


def print_profile(step: Callable[[], object]) -> None:
    """Print the host's time to issue a step, and the kernels that take most of the GPU's."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    issuing = time.perf_counter() - began
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        step()
        torch.cuda.synchronize()
    milliseconds, launches = collections.Counter(), collections.Counter()
    for event in recording.events():
        if event.device_type == DeviceType.CUDA:
            milliseconds[event.name] += event.device_time / 1e3
            launches[event.name] += 1
    lines = [
        f"host {issuing * 1e3:.1f} ms, GPU {milliseconds.total():.1f} ms "
        f"in {launches.total()} launches"
    ]
    for name, spent in milliseconds.most_common(_KERNELS_SHOWN):
        lines.append(f"{spent:8.2f} ms {launches[name]:5}  {name[:_NAME_WIDTH]}")
    print(*lines, sep="\n", file=sys.stderr, flush=True)
