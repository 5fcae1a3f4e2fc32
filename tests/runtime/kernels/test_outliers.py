"""Outlier channels cost the integer arithmetics no accuracy."""

import functools

import pytest
import torch

import lorapass
from lorapass.runtime.kernels import KernelArgs
from lorapass.runtime.kernels.quantize import quantize
from lorapass.runtime.kernels.select import native_kernels
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.registry import weight_format
from tests.runtime.kernels.test_attention import rounding_errors
from tests.support.models import ragged_batch, tiny_model

INT16 = torch.int16
TOKENS, DEPTH, COLS = 40, 1000, 150
CHANNELS = [5, 77, 901]

every_size = pytest.mark.parametrize("size", [1e-4, 30, 1e3, 1e4])


def kernels_that(have):
    kernels = {name: kernel for name, kernel in native_kernels().items() if have(kernel)}
    return pytest.mark.parametrize("kernel", kernels.values(), ids=kernels)


with_int16 = kernels_that(lambda kernel: INT16 in kernel.compute_dtypes)
with_int8 = kernels_that(lambda kernel: kernel.has_int8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scaled(matrix, size, channels=CHANNELS):
    matrix[..., channels] *= size
    return matrix


def error(found, exact, dim=None):
    return float(((found - exact).norm(dim=dim) / exact.norm(dim=dim)).max())


def stored(weight, quant):
    """A part, and what it decodes to."""
    format = weight_format(quant, *weight.shape)
    part = KernelArgs(quantize(weight, format) if format.is_quantized else weight, format)
    return part, format.decode(part.weight).double()


@with_int16
@every_size
@pytest.mark.parametrize("quant", ["none", "nf4", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_column_of_a_forward_is_as_exact_as_without_them(kernel, size, quant, dtype):
    x = scaled(torch.randn(TOKENS, DEPTH), size).to(dtype)
    # Some outputs are outliers too.
    weight = scaled(torch.randn(DEPTH, COLS), size, [3, 70]).T.contiguous()
    part, weight = stored(scaled(weight, 1 / size), quant)
    a, b = scaled(torch.randn(64, DEPTH), 1 / size), torch.zeros(COLS, 64)
    y = torch.empty(TOKENS, COLS)
    (h,) = kernel.forward(x, [part._replace(a=a, b=b)], [y], INT16)
    assert error(y, x.double() @ weight.T, dim=0) < 1.5e-3
    assert error(h, x.double() @ a.double().T, dim=0) < 1.5e-3


def dx_error(kernel, size, quant, allows_int8):
    grad = scaled(torch.randn(TOKENS, DEPTH), size)
    part, weight = stored(scaled(torch.randn(128, DEPTH), 1 / size).T.contiguous(), quant)
    dx, part = torch.empty(TOKENS, 128), part._replace(allows_int8=allows_int8)
    kernel.backward(None, [part], [grad], [None], dx, INT16)
    return error(dx, grad.double() @ weight)


@with_int16
@every_size
@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_so_is_dx(kernel, size, quant):
    assert dx_error(kernel, size, quant, allows_int8=False) < 1e-3


@with_int8
@every_size
@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_so_is_dx_in_int8(kernel, size, quant):
    assert 0.003 < dx_error(kernel, size, quant, allows_int8=True) < 0.015


@with_int16
def test_a_huge_token_with_a_tiny_gradient_does_not_drown_the_others(kernel):
    x, grad = torch.randn(200, 96), torch.randn(200, 80)
    x[0], grad[0] = x[0] * 1e4, grad[0] / 1e4
    a, b = torch.randn(64, 96), torch.randn(80, 64)
    parts = [KernelArgs(torch.zeros(80, 96), Dense(80, 96), None, a, b)]
    hs = kernel.forward(x, parts, [torch.empty(200, 80)], INT16)
    ((grad_a, grad_b),) = kernel.backward(x, parts, [grad], hs, None, INT16)
    assert error(grad_a, (grad @ b).T @ x) < 1e-3
    assert error(grad_b, grad.T @ (x @ a.T)) < 1e-3


@with_int16
def test_a_weak_channel_that_few_columns_read_is_kept(kernel):
    x, weight = torch.randn(TOKENS, DEPTH), scaled(torch.randn(COLS, DEPTH), 0)
    weight[[0, COLS - 1], CHANNELS[:2]] = 3
    y = torch.empty(TOKENS, COLS)
    kernel.forward(x, [stored(weight, "none")[0]], [y], INT16)
    assert error(y, x @ weight.T, dim=0) < 1e-3


@with_int16
def test_one_huge_weight_costs_the_other_columns_nothing(kernel):
    x, weight = torch.randn(TOKENS, DEPTH), scaled(torch.randn(COLS, DEPTH), 0)
    weight[[0, 70], [9, 900]] = 1e6
    y = torch.empty(TOKENS, COLS)
    kernel.forward(x, [stored(weight, "none")[0]], [y], INT16)
    assert error(y, x @ weight.T, dim=0) < 1e-3


@with_int16
def test_neither_threads_nor_other_tokens_change_a_row(kernel):
    x = scaled(torch.randn(200, DEPTH), 1e4)
    part, _ = stored(scaled(torch.randn(600, DEPTH), 1e-4), "none")
    alone, together, before = torch.empty(40, 600), torch.empty(200, 600), torch.get_num_threads()
    for threads, y in ((1, alone), (3, together)):
        torch.set_num_threads(threads)
        kernel.forward(x[: len(y)], [part], [y], INT16)
    torch.set_num_threads(before)
    assert torch.equal(alone, together[:40])


@every_size
@pytest.mark.parametrize("pair", ["query and key", "value and gradient"])
def test_attention_is_as_exact_as_without_them(operations, size, pair):
    if INT16 not in native_kernels()[operations.name].compute_dtypes:
        pytest.skip(f"{operations.name} has no int16")
    query, key, value, grad = torch.randn(4, 1, 2, 100, 64)
    grown, shrunk = (query, key) if pair == "query and key" else (grad, value)
    scaled(grown, size, [5, 41])
    scaled(shrunk, 1 / size, [5, 41])
    assert max(rounding_errors(operations, INT16, [query, key, value], grad)) < 6e-4


def grow_channels(model, size):
    """The model computes what it did. Returns how each adapter's factors must change for that."""
    (layer,) = model.model.layers
    attention, mlp, changes = layer.self_attn, layer.mlp, []
    for source, readers, channels in (
        (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj), [5, 77]),
        (attention.v_proj, (attention.o_proj,), [9]),
        (attention.k_proj, (), [3, 35]),  # A pair that rotates together.
        (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj), [6]),
        (mlp.up_proj, (mlp.down_proj,), [11, 200]),
        (model.model.norm, (model.lm_head,), [8]),
    ):
        changes.append((source, 0, channels, size))
        changes += [(reader, 1, channels, 1 / size) for reader in readers]
    changes.append((attention.q_proj, 0, [3, 35], 1 / size))
    for module, dim, channels, factor in changes:
        module.weight.data.transpose(0, dim)[channels] *= factor
    return changes


@pytest.mark.parametrize("size", [pytest.param(2**10, marks=pytest.mark.slow), 2**13])
@kernels_that(lambda kernel: kernel.name == "avx2")
def test_a_model_has_the_gradients_that_it_has_without_them(kernel, size, monkeypatch):
    monkeypatch.setenv("LORAPASS_KERNEL", kernel.name)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    build = functools.partial(tiny_model, "llama", **sizes, **heads, tie_word_embeddings=False)
    plain, model, batch = build(), build(), ragged_batch((70, 61))
    changes = grow_channels(model, size)
    lorapass.transform(model, lorapass.Plan(quant="none"))
    lorapass.step(model, batch)
    plain(**batch).loss.backward()

    # With B = 0, dB = s dW A^T.
    for name, module in model.named_modules():
        if hasattr(module, "weight_lora_A"):
            grad_w = plain.get_submodule(name).weight.grad
            for _, dim, channels, factor in (each for each in changes if each[0] is module):
                grad_w.transpose(0, dim)[channels] /= factor
            exact = 2 * grad_w @ module.weight_lora_A.detach().T
            assert error(module.weight_lora_B.grad, exact) < 0.015, name
