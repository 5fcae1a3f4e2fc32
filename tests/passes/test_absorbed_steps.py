"""No pass reads past a step that ran under `no_grad`, or past a copy of what is written to."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lorapass.passes.manager import Options, standard_passes
from tests.passes.programs import CPU, frozen, rewrite, tensor

W, BIAS, LABELS = frozen(8, 8), frozen(8), torch.arange(6)
A, B, TRAINED = (nn.Parameter(tensor(*shape).data / 4) for shape in ((2, 8), (8, 2), (8, 8)))


def without_gradient(function, x):
    with torch.no_grad():
        return function(x)


def heads(x):
    return x.view(2, 4, 2, 4).transpose(1, 2)


def write(x):
    y = x * 3
    without_gradient(lambda y: y.mul_(2), y)
    return y.sin()


def bias(x):
    return without_gradient(lambda y: y + BIAS, F.linear(x, W))


def flattening(x):
    return F.linear(without_gradient(lambda x: x.view(8, 8), x), W).view(2, 4, 8)


def unflattening(x):
    return without_gradient(lambda y: y.view(2, 4, 8), F.linear(x.view(8, 8), W))


def copy_of_a_written_tensor(x):
    y = x.sin().transpose(0, 1)
    flat = y.reshape(8, 8)
    y.mul_(3)
    return F.linear(flat, W).view(4, 2, 8)


def input_of_an_adapter(x):
    y = without_gradient(torch.clone, x)
    return F.linear(y, W) + F.linear(F.linear(y, A), B) * 1.5


def transposed_keys(x):
    keys = without_gradient(lambda k: k.transpose(2, 3), heads(x.sin()))
    return (heads(x) @ keys).softmax(-1) @ heads(x)


def repeated_keys(x):
    shared = heads(x.sin())[:, :1]
    keys = without_gradient(lambda k: k.repeat_interleave(2, 1), shared)
    return F.scaled_dot_product_attention(heads(x), keys, shared.repeat_interleave(2, 1))


def sinks(x):
    column = without_gradient(lambda s: s.expand(2, 2, 4, 1), heads(x)[:, :, :1, :1])
    return torch.cat([heads(x) @ heads(x).mT, column], -1).softmax(-1)[..., :-1] @ heads(x)


def masked_bias(x):
    later = x.new_ones(4, 4).triu(1).bool()
    mask = without_gradient(lambda bias: bias.masked_fill(later, -math.inf), heads(x.sin()))
    return F.scaled_dot_product_attention(heads(x), heads(x), heads(x), mask)


def input_of_a_head(x):
    logits = F.linear(without_gradient(lambda y: y[:, 1:], F.linear(x, W)), TRAINED)
    return F.cross_entropy(logits.flatten(0, 1), LABELS)


@pytest.mark.parametrize(
    "function",
    [
        *(
            write,
            bias,
            flattening,
            unflattening,
            copy_of_a_written_tensor,
        ),
        *(input_of_an_adapter, transposed_keys, repeated_keys, sinks, masked_bias, input_of_a_head),
    ],
)
def test_results_and_gradients_stay(function):
    passes = standard_passes(Options(CPU, is_foreign=True))
    rewrite(lambda x: (function(x), x.cos()), [tensor(2, 4, 8)], *passes)


def test_a_weight_that_is_transposed_under_no_grad_gets_no_gradient():
    def function(x, weight):
        return x @ without_gradient(torch.t, weight)

    assert rewrite(function, [tensor(2, 8), TRAINED], *standard_passes(Options(CPU))).own_ops == []
