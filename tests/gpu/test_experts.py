"""The grouped Triton products of a stack of experts, against float64 autograd on the host."""

import random

import pytest
import torch

from lorapass.runtime.kernels import KernelArgs
from lorapass.runtime.kernels.grouped import SortedRows, mask_of_expert
from lorapass.runtime.kernels.quantize import quantize
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.quant.registry import weight_format
from lorapass.runtime.random.dropout_hash import Mask
from tests.gpu.conftest import HAS_GPU
from tests.gpu.test_linear import FP16, moved
from tests.runtime.kernels.test_linears import BF16, FP32, QUANTIZED

TOLERANCE = {FP32: 1e-5, BF16: 2e-2, FP16: 3e-3}


def random_stack(rng, experts, height, width):
    values = torch.randn(experts, height, width) / width**0.5
    if rng.random() < 0.7:
        quant, double_quant = rng.choice(QUANTIZED)
        format = weight_format(quant, height, width, 64, double_quant)
        stack = KernelArgs(torch.stack([quantize(matrix, format) for matrix in values]), format)
    else:
        weight = rng.choice([values.bfloat16(), values.mT.contiguous().mT])
        stack = KernelArgs(weight, Dense(height, width))
    if rank := rng.choice([0, 5, 16, 20]):
        a, b = torch.randn(experts, rank, width) / width**0.5, torch.randn(experts, height, rank)
        mask = rng.choice([None, Mask(0.3, rng.getrandbits(63), rng.randrange(99), 7)])
        stack = stack._replace(a=a, b=b / rank**0.5, scale=1.5, mask=mask)
    return stack


def random_rows(rng, experts, tokens):
    """Some experts are idle, one may have several blocks, and some rows may have none."""
    counts = [rng.choice([0, 1, rng.randint(2, 12), 40]) for _ in range(experts)]
    count = sum(counts) + rng.choice([0, 3])
    sources, targets = (rng.choice([None, torch.randint(tokens, (count,))]) for _ in range(2))
    factors = rng.choice([None, torch.randn(count, 1)])
    ends = torch.tensor(counts).cumsum(0).to(rng.choice([torch.int32, torch.int64]))
    return SortedRows(ends, count, sources, targets, factors)


def reference(x, stack, rows, grad):
    named = {"dx": x, "dA": stack.a, "dB": stack.b, "dfactors": rows.factors}
    leaves = {k: v.double().requires_grad_() for k, v in named.items() if v is not None}
    ordered = leaves["dx"] if rows.sources is None else leaves["dx"][rows.sources]
    *groups, idle = ordered.tensor_split(rows.ends.tolist())
    results = []
    for expert, own in enumerate(groups):
        result = own @ stack.format.decode(stack.weight[expert]).double().T
        if stack.a is not None:
            mask = mask_of_expert(stack.mask, expert)
            dropped = own if mask is None else own * mask.factors(*own.shape)
            result = (
                result + stack.scale * dropped @ leaves["dA"][expert].T @ leaves["dB"][expert].T
            )
        results.append(result)
    y = torch.cat([*results, idle.new_zeros(len(idle), grad.shape[1])]) * leaves.get("dfactors", 1)
    if rows.targets is not None:
        y = y.new_zeros(grad.shape).index_add(0, rows.targets, y)
    grads = torch.autograd.grad(y, list(leaves.values()), grad.double())
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


@pytest.mark.parametrize("compute_dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("seed", range(4 if HAS_GPU else 2))
def test_random_stacks_match_autograd(kernel, device, compute_dtype, seed):
    rng = random.Random(f"{seed} {compute_dtype}")
    height, width = (rng.choice([rng.randint(1, 70), 64, 160]) for _ in range(2))
    experts, tokens = rng.randint(1, 5), 11
    stack, rows = random_stack(rng, experts, height, width), random_rows(rng, experts, tokens)
    x = torch.randn(rows.count if rows.sources is None else tokens, width).to(compute_dtype)
    grad = torch.randn(rows.count if rows.targets is None else tokens, height)
    expected = reference(x, stack, rows, grad)

    x, stack, rows, grad = moved([x, stack, rows, grad], device)
    found = {"y": grad, "dx": x.float(), "dfactors": rows.factors}
    found = {k: v if v is None else torch.full_like(v, torch.nan) for k, v in found.items()}
    h = kernel.experts.forward(x, stack, rows, found["y"], compute_dtype)
    found["dA"], found["dB"] = kernel.experts.backward(
        x, stack, rows, grad, h, found["dx"], found["dfactors"], compute_dtype
    )
    for name, exact in expected.items():
        bound = TOLERANCE[compute_dtype] * float(exact.abs().max() if exact.numel() else 0)
        ours = {name: found[name].double().cpu()}
        torch.testing.assert_close(ours, {name: exact}, rtol=0, atol=bound)
