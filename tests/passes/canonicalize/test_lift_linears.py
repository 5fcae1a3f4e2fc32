import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.lift_linears import LiftLinears
from tests.passes.programs import frozen, rewrite, tensor

INPUTS = [tensor(2, 3, 8), frozen(5, 8), frozen(5)]
SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "matmul and a bias": lambda x, w, b: x @ w.T + b,
    "einsum": lambda x, w, b: torch.einsum("bti,oi->bto", x, w),
    "flattened addmm": lambda x, w, b: torch.addmm(b, x.view(6, 8), w.t()).view(2, 3, 5),
    "copied weight": lambda x, w, b: x @ w.transpose(0, 1).contiguous(),
}
LOOK_ALIKES = {
    "two activations": lambda x, w, b: x @ x.transpose(1, 2),
    "computed weight": lambda x, w, b: F.linear(x, w * 2),
    "another einsum": lambda x, w, b: torch.einsum("bti,oi->bo", x, w),
    "scaled addmm": lambda x, w, b: torch.addmm(b, x.view(6, 8), w.t(), alpha=2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_op(name):
    assert rewrite(SPELLINGS[name], INPUTS, LiftLinears()).after == ["lifted_linear"]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_another_product_is_left(name):
    assert rewrite(LOOK_ALIKES[name], INPUTS, LiftLinears()).is_nothing


def test_a_bias_stays_apart_if_the_bare_product_is_read_too():
    def function(x, w, b):
        product = x @ w.T
        return product + b, product

    assert rewrite(function, INPUTS, LiftLinears()).after == ["lifted_linear", "add"]
