import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.fuse.fuse_pointwise import FusePointwise
from lorapass.passes.ir.target import Target
from tests.passes.programs import CPU, rewrite


def fused(function, inputs, target=CPU):
    return rewrite(function, inputs, Simplify(), FusePointwise(), target=target)


def pointwise_inputs():
    torch.manual_seed(0)
    x, other = (torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(2))
    return x, other, torch.randn(8), torch.randn(1, 1, 5, 8)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


def without_grad(function, x):
    with torch.no_grad():
        return function(x)


def turned(x, sign=-1):
    return torch.cat((-x[..., 4:], x[..., :4])[::-sign], dim=-1)


def turned_by_chunks(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], -1)


FUSED = {
    "rsqrt": (lambda x, y, w, t: w * (x * torch.rsqrt(mean_square(x) + 0.1)).float(), "rms_norm"),
    "sqrt": (lambda x, y, w, t: x / (0.1 + (x * x).mean(3, True)).sqrt() * (1 + w), "rms_norm"),
    "power": (lambda x, y, w, t: (x.square().mean([-1], True) + 0.1) ** -0.5 * x, "rms_norm"),
    "torch": (lambda x, y, w, t: F.rms_norm(x, (8,), w), "rms_norm"),
    "silu": (lambda x, y, w, t: y * F.silu(x), "gated_activation"),
    "gelu": (lambda x, y, w, t: F.gelu(x, approximate="tanh") * y, "gated_activation"),
    "slices": (lambda x, y, w, t: x * t + turned(x) * w, "rotary"),
    "chunks": (lambda x, y, w, t: w * turned_by_chunks(x) + t * x, "rotary"),
}
LOOK_ALIKES = {
    "another dim": lambda x, y, w, t: x * torch.rsqrt(mean_square(x, 2) + 0.1),
    "another tensor": lambda x, y, w, t: y * torch.rsqrt(mean_square(x) + 0.1),
    "another power": lambda x, y, w, t: x * (mean_square(x) + 0.1) ** 0.5,
    "no gradient": lambda x, y, w, t: x * torch.rsqrt(without_grad(mean_square, x) + 0.1),
    "exact gelu": lambda x, y, w, t: F.gelu(x) * y,
    "broadcast": lambda x, y, w, t: F.silu(x) * w,
    "frozen gate": lambda x, y, w, t: without_grad(F.silu, x) * y,
    "trained table": lambda x, y, w, t: x * y + turned(x) * t,
    "other order": lambda x, y, w, t: x * t + turned(x, sign=1) * t,
    "other halves": lambda x, y, w, t: x * t + turned(y) * t,
    "interleaved": lambda x, y, w, t: x * t + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * t,
}


@pytest.mark.parametrize("name", FUSED)
def test_each_spelling_becomes_one_op(name):
    function, expected = FUSED[name]
    change = fused(function, pointwise_inputs())
    (op,) = change.own_ops
    assert op.endswith(expected)
    assert not set(change.after) & {"mul", "mean", "cat", "div"}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_computes_something_else_is_left(name):
    assert fused(LOOK_ALIKES[name], pointwise_inputs()).own_ops == []


def test_a_trained_weight_stays_outside_its_norm():
    x, y, weight, table = pointwise_inputs()
    change = fused(FUSED["rsqrt"][0], (x, y, weight.requires_grad_(), table))
    assert change.own_ops == ["frozen_rms_norm"]
    assert "mul" in change.after


def test_the_pytorch_kernel_gets_no_fused_op():
    assert fused(FUSED["silu"][0], pointwise_inputs(), Target()).is_nothing
