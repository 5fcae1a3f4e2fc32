"""Graphs and eager calls share their lowerings, and so accept the same spellings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lorapass
from tests.support.models import randomized
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    randomize_adapter,
    transformed_pair,
)

IN, OUT = 16, 24
STANCES = {"graph": "default", "eager": "force_eager"}

# Each takes a matrix of inputs, an `[out, in]` weight and a bias.
SPELLINGS = {
    "linear": F.linear,
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "matmul": lambda x, w, b: x @ w.T + b,
    "mm": lambda x, w, b: torch.mm(x, w.t()) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.mT),
    "broadcast_bias": lambda x, w, b: torch.addmm(b[None], x, w.T),
    "einsum": lambda x, w, b: torch.einsum("ti,oi->to", x, w) + b,
    "einsum_transposed": lambda x, w, b: torch.einsum("...i,io->...o", x, w.T) + b,
    "transpose": lambda x, w, b: x.matmul(torch.transpose(w, dim0=-1, dim1=0)) + b,
    "swapaxes": lambda x, w, b: x @ w.swapaxes(0, 1) + b,
    "contiguous": lambda x, w, b: x @ w.T.contiguous() + b,
    "idle_cast": lambda x, w, b: F.linear(x.type_as(w), w.to(x.dtype), b),
    "copy": lambda x, w, b: x @ w.to(torch.float32, copy=True).T + b,
}


class Spelt(nn.Linear):
    def __init__(self, spelling):
        super().__init__(IN, OUT)
        self.spelling = spelling

    def forward(self, x):
        return SPELLINGS[self.spelling](x, self.weight, self.bias)


class Network(nn.Module):
    def __init__(self, spellings):
        super().__init__()
        self.first = nn.Linear(8, IN)
        self.layers = nn.ModuleDict({f"by_{name}": Spelt(name) for name in spellings})

    def forward(self, x):
        hidden = self.first(x)
        return sum(layer(hidden).tanh() for layer in self.layers.values()).square().mean()


def network_and_batch(spellings):
    torch.manual_seed(0)
    return randomized(Network(spellings)), {"x": torch.randn(5, 8)}


@pytest.mark.parametrize("mode", STANCES)
def test_no_spelling_of_a_linear_decodes_its_weight(mode, notices):
    plain, batch = network_and_batch(SPELLINGS)
    model, reference = transformed_pair(plain, example=batch)
    assert len(lorapass.adapter_state(model)) == 2 * (len(SPELLINGS) + 1)
    with torch.compiler.set_stance(STANCES[mode]):
        assert_same_step(model, reference, batch)
    assert not [text for text in notices() if "decoded whole" in text]


def test_dora_with_dropout_is_the_same_in_both():
    plain, batch = network_and_batch(["addmm", "broadcast_bias", "einsum", "copy"])
    plan, grads = lorapass.Plan(rank=4, dora=True, dropout=0.25, precision="fp32"), []
    for stance in STANCES.values():
        model = lorapass.transform(copy.deepcopy(plain).train(), plan, example=batch)
        randomize_adapter(model)
        with torch.compiler.set_stance(stance):
            lorapass.step(model, batch)
        grads.append(lorapass.adapter_state(model, grads=True))
    assert_same_grads(*grads, tolerance=1e-5)


@pytest.fixture
def layer():
    plain, batch = network_and_batch(["linear"])
    return transformed_pair(plain, example=batch)[0].first


def test_a_cast_of_a_weight_has_its_values_and_its_gradient(layer):
    cast, whole = layer.weight.T.half().contiguous().float(), layer.weight + 0
    assert cast.is_contiguous() and torch.equal(cast, whole.T.half().float())
    actual, expected = (
        torch.autograd.grad(each.sum(), layer.weight_lora_B)[0] for each in (cast, whole)
    )
    torch.testing.assert_close(actual, expected)


def test_a_write_to_a_copy_reaches_its_products_and_not_the_weight(layer):
    x = torch.randn(3, 8)
    with torch.no_grad():
        expected, duplicate = F.linear(x, layer.weight), layer.weight.to(x.dtype, copy=True)
        view = duplicate.T
        duplicate.mul_(2)
        torch.testing.assert_close(x @ view, 2 * expected)
        torch.testing.assert_close(F.linear(x, layer.weight), expected)


def test_a_copy_keeps_the_adapter_and_the_gradient_mode_of_its_time(layer):
    x = torch.randn(3, 8)
    with torch.no_grad():
        expected, duplicate = F.linear(x, layer.weight), layer.weight.to(x.dtype, copy=True)
        layer.weight_lora_B.add_(1)
    actual = F.linear(x, duplicate)
    assert not actual.requires_grad
    torch.testing.assert_close(actual, expected)
