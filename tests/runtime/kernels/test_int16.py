"""The int16 arithmetic keeps its error bound on values that fixed point finds hard."""

import pytest
import torch

from lorapass.runtime.kernels import KernelArgs
from lorapass.runtime.kernels.select import native_kernels
from lorapass.runtime.quant.dense import Dense

INT16 = torch.int16
TOKENS, DEPTH, COLS = 50, 768, 40
KERNELS = {
    name: kernel for name, kernel in native_kernels().items() if INT16 in kernel.compute_dtypes
}

pytestmark = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both_products(kernel, x, weight):
    """`x weight^T`, as a forward and as a backward."""
    y, dx = torch.empty(2, len(x), len(weight))
    kernel.forward(x, [KernelArgs(weight, Dense(*weight.shape))], [y], INT16)
    flipped = weight.T.contiguous()
    part = KernelArgs(flipped, Dense(*flipped.shape))
    kernel.backward(None, [part], [x], [None], dx, INT16)
    return y, dx


def assert_within_bound(kernel, x, weight):
    """Each factor is off by at most half a step in each element."""
    exact = x.double() @ weight.double().T
    norms = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    for result in both_products(kernel, x, weight):
        assert ((result - exact).abs() <= 1.001 * DEPTH**0.5 / 32760 * norms + 2**-149).all()


def test_it_rounds_but_several_times_less_than_bfloat16(kernel):
    x, weight = torch.randn(TOKENS, DEPTH), torch.randn(COLS, DEPTH)
    exact = x @ weight.T
    bfloat16_error = (x.bfloat16().float() @ weight.bfloat16().float().T - exact).norm()
    for result in both_products(kernel, x, weight):
        assert bfloat16_error / 20 < (result - exact).norm() < bfloat16_error / 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parallel_vectors_do_not_overflow(kernel, dtype):
    x = torch.randn(TOKENS, DEPTH)
    x[0], x[1], x[2], x[3] = 1, -1, torch.eye(DEPTH)[5], -torch.eye(DEPTH)[5]
    x[4, 7] = 1e6
    assert_within_bound(kernel, x.to(dtype), x[:COLS].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_row_and_column_keeps_its_own_magnitude(kernel, dtype):
    def graded(count, low, high):
        sizes = torch.logspace(low, high, count, dtype=torch.float64)[torch.randperm(count)]
        sizes[3] = 0
        return (torch.randn(count, DEPTH) * sizes[:, None]).to(dtype)

    assert_within_bound(kernel, graded(TOKENS, -38, 35), graded(COLS, -1, 0))
    assert_within_bound(kernel, graded(TOKENS, -1, 0), graded(COLS, -38, 30))


def test_the_smallest_subnormals_are_exact(kernel):
    x = torch.randint(-3, 4, (TOKENS, DEPTH)) * 2.0**-149
    weight = torch.eye(COLS, DEPTH) * 2.0**40
    for result in both_products(kernel, x, weight):
        torch.testing.assert_close(result, x[:, :COLS] * 2.0**40, rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_value_that_is_not_finite_spoils_its_row_or_column_alone(kernel, value, dtype):
    x, weight = torch.randn(TOKENS, DEPTH).to(dtype), torch.randn(COLS, DEPTH)
    x[7, 100] = weight[9, 200] = value
    x[8] = 0
    for result in both_products(kernel, x, weight):
        assert torch.equal(result.isfinite(), (x.float() @ weight.T).isfinite())


@pytest.mark.parametrize("rank", [4, 64])
def test_a_tiny_adapter_is_not_rounded_against_the_weight(kernel, rank):
    # The weight is large only where the activations are 0, so the adapter is the whole result.
    x, grad = torch.randn(2, TOKENS, DEPTH)
    weight = torch.zeros(DEPTH, DEPTH)
    x[:, 0], grad[:, 0], weight[0], weight[:, 0] = 0, 0, 0, 0
    weight[0, 0] = 100
    a, b = torch.randn(rank, DEPTH), torch.randn(DEPTH, rank) * 1e-12
    parts = [KernelArgs(weight, Dense(DEPTH, DEPTH), None, a, b)]
    y, dx = torch.empty(2, TOKENS, DEPTH)
    kernel.backward(x, parts, [grad], kernel.forward(x, parts, [y], INT16), dx, INT16)
    for result, exact in ((y, x @ a.T @ b.T), (dx, grad @ b @ a)):
        assert ((result - exact).norm(dim=0) < 2e-3 * exact.norm(dim=0)).all()
