"""The recurrent ops call the GPU libraries by their conventions.

transformers' fallbacks follow those, and stand in for the libraries here.
"""

import importlib
import types

import pytest
import torch

from lorapass.capture.kernel_hooks.hooks import closure_of, plain_function
from lorapass.runtime.ops.recurrent import conv, matrix_scans, recurrence, selective_scan
from tests.runtime.kernels import test_recurrent as cases

# A case, the function that its op should ask for, and the family and hook that stand in for that.
LIBRARIES = [
    (cases.conv_case, "causal_conv1d.causal_conv1d_fn", "mamba", "causal_conv1d_fn"),
    (cases.delta_case, "fla.ops.gated_delta_rule.chunk_gated_delta_rule", "qwen3_5",
     "torch_chunk_gated_delta_rule"),
    (cases.delta_by_feature_case, "fla.ops.kda.chunk_kda", "kimi_linear",
     "chunk_kimi_delta_attention"),
    (cases.state_space_case, "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined", "bamba",
     "mamba2_chunk_scan"),
    (cases.selective_case, "mamba_ssm.ops.selective_scan_interface.selective_scan_fn", "mamba",
     "mamba_selective_scan"),
]  # fmt: skip


@pytest.mark.parametrize(("case", "wanted", "family", "hook"), LIBRARIES)
def test_a_library_gives_what_plain_torch_does(case, wanted, family, hook, monkeypatch):
    torch.manual_seed(0)
    # The convolution's library takes 16 channels with 4 taps and no dilation.
    picks = iter((2, 3, 1, 0) if case is cases.conv_case else ())
    kind, options, inputs, _ = case(lambda choices: choices[next(picks, -1)], (2, 9))
    op, weights = kind("triton", torch.float16, False, *options), [torch.randn(inputs[0].shape)]
    expected = cases.with_gradients(op, inputs, weights)

    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    fallback, asked = closure_of(plain_function(getattr(modeling, hook)))["torch_function"], []

    def library(x, module, name):
        asked.append(f"{module}.{name}")
        return fallback

    for module in (conv, matrix_scans, selective_scan):
        monkeypatch.setattr(module, "gpu_function", library)
    for found, exact in zip(cases.with_gradients(op, inputs, weights), expected, strict=True):
        assert (found - exact).norm() < 3e-3 * exact.norm()
    assert asked == [wanted]


def test_a_missing_library_is_named(monkeypatch, notices):
    monkeypatch.setattr(recurrence, "_is_installed", lambda package: False)

    def function_for(is_cuda, length):
        x = types.SimpleNamespace(is_cuda=is_cuda, shape=(1, length, 8))
        return recurrence.gpu_function(x, "fla.ops.kda", "chunk_kda")

    assert function_for(False, 9) is function_for(True, 1) is None
    assert not notices()
    assert function_for(True, 9) is None
    (message,) = notices()
    assert "pip install flash-linear-attention" in message
