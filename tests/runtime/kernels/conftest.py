import re
from pathlib import Path

import pytest
import torch

from lorapass.runtime.kernels import operations_for
from lorapass.runtime.kernels.cpu.abi import PATHS
from lorapass.runtime.kernels.select import native_kernels


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Emulated lanes are slow, so the quick checks only cover what the tiles do on them."""
    for item in items:
        words = set(re.split(r"[-\[\]]", item.name))
        if item.path.parent != Path(__file__).parent or not words & emulated_paths():
            continue
        is_on_tiles = "torch.bfloat16" in words or item.path.stem.endswith(("int8", "tiles"))
        if not is_on_tiles or "thread" in item.name:
            item.add_marker(pytest.mark.slow)


def emulated_paths():
    return {"amx_emulated"} if "avx512bf16" in native_kernels() else {"amx_emulated", "onednn"}


@pytest.fixture(params=PATHS)
def operations(request, monkeypatch):
    """Those of each path that this CPU runs, on one thread unless the test asks for more."""
    if request.param not in native_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("LORAPASS_KERNEL", request.param)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield operations_for(torch.device("cpu"))
    torch.set_num_threads(threads)
