"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter.

They need neither bitsandbytes nor the native library.
"""

import pytest
import torch

from lorapass.runtime.kernels import kernel_for

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture
def device(monkeypatch):
    """Where the Triton kernel runs."""
    pytest.importorskip("triton")
    monkeypatch.setenv("LORAPASS_KERNEL", "triton")
    torch.manual_seed(0)
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def kernel(device):
    found = kernel_for(device)
    assert found.name == "triton"
    return found
