"""An op's result and gradients against those of a formula in float64."""

import torch

# Bounds on the error of an element, relative to the largest element of its tensor.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def result_and_grads(function, inputs, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))


def assert_matches(op, formula, inputs, label=""):
    with torch.no_grad():
        example = op(*inputs)
    grad = torch.randn(example.shape).bfloat16()
    found = result_and_grads(op, inputs, grad)
    expected = result_and_grads(formula, [tensor.double() for tensor in inputs], grad)
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        if exact.numel():
            tolerance = max(TOLERANCE[ours.dtype], TOLERANCE[example.dtype])
            error = (ours - exact).abs().max() / exact.abs().max().clamp_min(1)
            assert error <= tolerance, f"tensor {index} of {label}"
