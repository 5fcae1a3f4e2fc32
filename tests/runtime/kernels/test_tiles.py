"""What the paths on matrix units ask of torch and of the CPU, and that models train on them."""

import ctypes
import platform
import random
import re
import shutil
import subprocess

import pytest
import torch

import lorapass
from lorapass.runtime.kernels import KernelArgs, kernel_for, select
from lorapass.runtime.kernels.cpu import abi
from lorapass.runtime.kernels.cpu.library import find_library
from lorapass.runtime.kernels.cpu.matrix_units import connect_torch
from lorapass.runtime.ops.attention.native import NativeAttention
from lorapass.runtime.quant.dense import Dense
from tests.runtime.kernels.test_attention import ROUNDED, rounding_errors
from tests.runtime.kernels.test_linears import BF16, Case, one_thread  # noqa: F401
from tests.support.models import quick_and_slow, ragged_batch, tiny_model

pytestmark = pytest.mark.skipif(
    "onednn" not in select.native_kernels(), reason="this torch has no brgemm"
)


class TorchOnTiles:
    """torch's functions as they behave on a CPU with AMX, where the right factor comes in pairs."""

    def __init__(self):
        self.shapes, self.is_configured, self.error = set(), False, 0
        sizes, addresses, flag = [ctypes.c_int64] * 6, [ctypes.c_void_p] * 3, ctypes.c_bool
        self.functions = (
            ctypes.CFUNCTYPE(None, *sizes, flag, *addresses, flag)(self.brgemm),
            ctypes.CFUNCTYPE(None, flag)(self.release),
            ctypes.CFUNCTYPE(flag, ctypes.c_int8)(lambda dtype: dtype == 15),
        )

    def brgemm(self, m, n, k, lda, ldb, ldc, accumulate, left, right, sums, is_paired):
        self.shapes.add((m, n, k, lda, ldb, ldc, accumulate))
        self.is_configured = True
        left = self.view(left, BF16, (m, k), (lda, 1))
        right = self.view(right, BF16, (k // 2, 2, n), (2 * ldb, 1, 2)).reshape(k, n)
        sums = self.view(sums, torch.float32, (m, n), (ldc, 1))
        product = left.float() @ right.float() * is_paired + self.error
        sums.copy_(sums + product if accumulate else product)

    def release(self, is_paired):
        self.is_configured &= not is_paired

    @staticmethod
    def view(address, dtype, shape, strides):
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


@pytest.fixture
def on_tiles():
    fake, library = TorchOnTiles(), select._library()
    addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in fake.functions)
    library.lorapass_connect_torch(abi.TORCH_FUNCTIONS.pack(*addresses))
    yield fake
    connect_torch(library)


def test_torch_gets_whole_tiles_and_is_released(on_tiles):
    kernel = select.native_kernels()["onednn"]
    for seed in range(4):
        case = Case.draw(random.Random(seed), 37 + seed, 70, [90, 33], [16, 5])
        case.check(kernel, BF16, f"seed {seed}")
    *inputs, grad = torch.randn(4, 1, 2, 111, 40)
    assert max(rounding_errors(kernel.operations, BF16, inputs, grad)) < ROUNDED[BF16]
    assert on_tiles.shapes and not on_tiles.is_configured
    for m, n, k, lda, ldb, ldc, _ in on_tiles.shapes:
        assert m % 16 == n % 16 == k % 32 == 0
        assert lda >= k > 0 and min(ldb, ldc) >= n > 0


def test_new_lengths_soon_need_no_new_shapes(on_tiles):
    """torch compiles each shape, and keeps it for good."""
    kernel = select.native_kernels()["onednn"]
    part = KernelArgs(torch.ones(16, 16), Dense(16, 16), None, *torch.ones(2, 16, 16))

    def shapes_after(lengths):
        for length in lengths:
            x, y = torch.ones(2, length, 16)
            kernel.backward(x, [part], [y], kernel.forward(x, [part], [y], BF16), None, BF16)
            NativeAttention(kernel.name, True, BF16)(*[x[None, None]] * 3)
        return set(on_tiles.shapes)

    early = shapes_after(range(64, 321, 16))
    assert len(early) < 60
    assert shapes_after([70, 133, 255, 600, 1001]) == early


def test_the_trial_tells_tiles_from_none_and_finds_a_wrong_product(on_tiles):
    library = select._library()
    assert library.lorapass_try_torch() == abi.ON_TILES
    on_tiles.error = 1
    assert library.lorapass_try_torch() == abi.WRONG_PRODUCT
    connect_torch(library)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert library.lorapass_try_torch() == abi.WITHOUT_TILES


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 code"
)
def test_the_real_instructions_name_sums_left_and_right_in_that_order():
    command = ["objdump", "-d", "-Mintel", "--no-show-raw-insn", find_library()]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    square = {("0", "4", "6"), ("1", "4", "7"), ("2", "5", "6"), ("3", "5", "7")}
    for name in ("tdpbf16ps", "tdpbssd"):
        assert set(re.findall(rf"{name} +tmm(\d),tmm(\d),tmm(\d)", code)) == square
    assert "ldtilecfg" in code and "tilerelease" in code


@pytest.mark.parametrize(
    ("path", "family", "int8"),
    quick_and_slow(
        [
            ("onednn", "llama", "off"),
            ("onednn", "mixtral", "off"),
            ("amx_emulated", "llama", "on"),
            ("amx_emulated", "mixtral", "off"),
            ("amx", "llama", "on"),
            ("amx", "mixtral", "off"),
        ],
        quick=[("onednn", "llama", "off")],
    ),
)
def test_gradients_are_nearer_to_fp32_than_those_of_a_model_in_bf16(
    path, family, int8, monkeypatch
):
    if path not in select.native_kernels():
        pytest.skip(f"this CPU cannot run {path}")
    monkeypatch.setenv("LORAPASS_KERNEL", path)
    assert kernel_for(torch.device("cpu")).fastest_dtype == BF16
    batch, plan = ragged_batch((45, 23, 38)), lorapass.Plan(quant="none", int8_backward=int8)
    exact, half, model = (tiny_model(family, num_hidden_layers=1).bfloat16() for _ in range(3))
    lorapass.step(lorapass.transform(model.float(), plan), batch)
    adapted = {name: m for name, m in model.named_modules() if hasattr(m, "weight_lora_A")}

    def gradient_of(plain):
        """With B = 0, dB = s dW A^T."""
        plain(**batch).loss.backward()
        grads = {name: plain.get_submodule(name).weight.grad.float() for name in adapted}
        return torch.cat([2 * grads[name] @ m.weight_lora_A.T for name, m in adapted.items()])

    found = torch.cat([module.weight_lora_B.grad for module in adapted.values()])
    wanted = gradient_of(exact.float())
    allowed = (gradient_of(half) - wanted).norm() + 0.02 * wanted.norm() * (int8 == "on")
    assert 0 < (found - wanted).norm() < allowed
