import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.ir.program import Variant
from lorapass.passes.ir.target import Target
from lorapass.passes.precision.scale_gradients import ScaleGradients
from tests.passes.programs import LOWERING, frozen, rewrite, tensor

X, WEIGHT = tensor(3, 8), frozen(5, 8)


def scaled(compute_dtype):
    target, passes = Target(compute_dtype=compute_dtype), (*LOWERING, ScaleGradients())
    options = {"target": target, "variant": Variant(scales_gradients=True), "tolerance": 1e-2}
    return rewrite(lambda x, w: F.linear(x, w), [X, WEIGHT], *passes, **options)


def test_a_gradient_that_fp16_would_flush_to_zero_survives():
    program = scaled(torch.float16).program
    (result,) = fx.GraphModule(program.module, program.graph)(X, WEIGHT)
    (gradient,) = torch.autograd.grad(result.sum() * 1e-12, X)
    torch.testing.assert_close(gradient * 1e12, WEIGHT.sum(0).expand(3, 8), atol=1e-2, rtol=1e-2)


def test_fp32_needs_no_scale():
    assert scaled(torch.float32).is_nothing
