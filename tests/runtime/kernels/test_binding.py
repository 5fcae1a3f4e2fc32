"""A wrong call of the native kernel raises, and a right one needs no fresh memory."""

import dataclasses
import resource

import pytest
import torch

from lorapass.runtime.core.sharding import Window
from lorapass.runtime.kernels import KernelArgs
from lorapass.runtime.kernels.select import native_kernels
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.int8 import Int8
from lorapass.runtime.random.dropout_hash import Mask


class Unknown(Dense):
    is_quantized = True


FORMAT = Int8(6, 8, 32)
DENSE = Dense(6, 8)
PART = KernelArgs(
    torch.zeros(FORMAT.sections.end, dtype=torch.uint8),
    FORMAT,
    torch.zeros(6),
    torch.zeros(2, 8),
    torch.zeros(6, 2),
)


@pytest.fixture
def kernel():
    return native_kernels()["portable"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": PART.weight[:-1]}, "weight must be contiguous uint8"),
        ({"weight": PART.weight.float()}, "weight must be contiguous uint8"),
        ({"weight": PART.weight[:1].expand_as(PART.weight)}, "weight must be contiguous uint8"),
        ({"weight": PART.weight.to("meta")}, "weight must be in CPU memory"),
        ({"weight": torch.zeros(8, 6), "format": DENSE}, r"weight must be .* shape \[6, 8\]"),
        ({"weight": torch.zeros(6, 8).double(), "format": DENSE}, "weight must be float32"),
        ({"weight": torch.zeros(6, 16)[:, ::2], "format": DENSE}, "each row or in each column"),
        ({"format": dataclasses.replace(FORMAT, cols=9)}, "9 columns"),
        ({"format": Unknown(6, 8)}, "cannot decode"),
        ({"format": dataclasses.replace(FORMAT, block_size=48)}, "power of two"),
        ({"format": dataclasses.replace(FORMAT, window=Window(6, 8, ((0, 5),), 0))}, "window"),
        ({"format": dataclasses.replace(FORMAT, window=Window(6, 8, ((0, 6),), 1))}, "window"),
        ({"bias": torch.zeros(5)}, "bias must be"),
        ({"a": torch.zeros(2, 8).bfloat16()}, "a must be"),
        ({"b": torch.zeros(2, 6).T}, "b must be"),
        ({"b": torch.zeros(6, 3)}, "b must be"),
        ({"a": None}, "both a and b"),
        ({"mask": Mask(1.0, 0)}, "probability"),
    ],
)
def test_a_wrong_part_is_refused(kernel, change, message):
    with pytest.raises(ValueError, match=message):
        kernel.forward(
            torch.zeros(4, 8), [PART._replace(**change)], [torch.zeros(4, 6)], torch.float32
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4, 8).half()}, "x must be float32 or bfloat16"),
        ({"x": torch.zeros(8, 4).T}, "x must be contiguous in each row"),
        ({"outputs": [torch.zeros(3, 6)]}, r"output must be .* shape \[4, 6\]"),
        ({"outputs": [torch.zeros(6).expand(4, 6)]}, "overlapping rows"),
        ({"outputs": []}, "shorter"),
        ({"compute_dtype": torch.float64}, "compute_dtype must be"),
    ],
)
def test_a_wrong_forward_is_refused(kernel, change, message):
    call = {"x": torch.zeros(4, 8), "outputs": [torch.zeros(4, 6)], "compute_dtype": torch.float32}
    with pytest.raises(ValueError, match=message):
        kernel.forward(parts=[PART], **call | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "needs x"),
        ({"x": torch.zeros(3, 8)}, "x must be"),
        ({"projections": [None]}, "its projection"),
        ({"projections": [torch.zeros(3, 2)]}, "projection must be"),
        ({"grads": [torch.zeros(4, 5)]}, "grad must be"),
        ({"grads": [torch.zeros(()).expand(4, 6)]}, "grad must be contiguous in each row"),
        ({"grad_x": torch.zeros(4, 7)}, "grad_x must be"),
    ],
)
def test_a_wrong_backward_is_refused(kernel, change, message):
    call = {
        "x": torch.zeros(4, 8),
        "grads": [torch.zeros(4, 6)],
        "projections": [torch.zeros(4, 2)],
        "grad_x": torch.zeros(4, 8),
    }
    with pytest.raises(ValueError, match=message):
        kernel.backward(parts=[PART], compute_dtype=torch.float32, **call | change)


def test_scratch_that_cannot_be_allocated_raises(kernel, monkeypatch):
    # Scratch for this many threads exceeds any address space.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2**40)
    with pytest.raises(MemoryError, match="scratch"):
        kernel.forward(torch.zeros(4, 8), [PART], [torch.zeros(4, 6)], torch.float32)


def test_a_larger_weight_faults_in_no_more_memory(kernel):
    def page_faults(size):
        format = Int8(size, size)
        part = KernelArgs(torch.full(format.stored_shape, 0, dtype=torch.uint8), format)
        x, y = torch.ones(16, size), torch.ones(16, size)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(5):
            kernel.forward(x, [part], [y], torch.float32)
            kernel.backward(None, [part], [y], [None], x, torch.float32)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    page_faults(2048)
    # One decoded weight would take 16384 small pages.
    assert page_faults(4096) < 200
