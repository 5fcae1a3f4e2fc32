import pytest
import torch

from lorapass.runtime.kernels import operations_for
from lorapass.runtime.kernels.abi import PATHS
from lorapass.runtime.kernels.choice import native_kernels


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
