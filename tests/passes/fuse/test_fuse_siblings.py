import torch
import torch.nn.functional as F

from lorapass.passes.fuse.fuse_siblings import FuseSiblings
from tests.passes.programs import LOWERING, BoundLinear, rewrite, tensor

GATE, UP = BoundLinear(64, 8), BoundLinear(64, 8, "int8")


def fused(function):
    return rewrite(function, [tensor(3, 64)], *LOWERING, FuseSiblings())


def test_linears_that_share_an_input_become_one_op():
    change = fused(lambda x: GATE(x).sin() * UP(x))
    assert change.before == ["lora_linears", "getitem", "sin", "lora_linears", "getitem", "mul"]
    assert change.after == ["lora_linears", "getitem", "sin", "getitem", "mul"]


def test_linears_of_two_inputs_stay_apart():
    assert fused(lambda x: GATE(x) * UP(x.sin())).is_nothing


def test_linears_in_two_gradient_modes_stay_apart():
    def function(x):
        with torch.no_grad():
            gate = GATE(x)
        return gate * UP(x)

    assert fused(function).is_nothing


def test_a_write_between_them_is_reported():
    def function(x):
        y = x * 2
        with torch.no_grad():
            gate = GATE(y)
            y.add_(1)
            up = UP(y)
        return gate * up * x.sum()

    change = fused(function)
    assert change.is_nothing and "changed in place" in change.reasons


def test_a_write_to_a_bias_between_them_is_reported():
    def function(x):
        bias = x[0, :8].detach().clone()
        gate = F.linear(x, GATE.weight(x), bias)
        bias.mul_(3)
        return gate * F.linear(x, UP.weight(x), bias)

    change = fused(function)
    assert change.is_nothing and "its bias is changed in place" in change.reasons
