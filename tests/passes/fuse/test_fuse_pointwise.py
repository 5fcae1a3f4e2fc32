"""Which spellings become native ops, and that the rewritten graph computes the same."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.capture.dynamo import Traced, as_program
from lorapass.compiler.local_target import local_target
from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.fuse.fuse_pointwise import FusePointwise
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import type_of
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.manager import run_passes
from lorapass.passes.precision.narrow_interiors import NarrowInteriors
from lorapass.runtime.core.op import Op

CPU = torch.device("cpu")
PASSES = (Simplify(), FusePointwise(), LowerAttention())


def rewritten(function, inputs, passes=PASSES, tolerance=1e-5, **target):
    """The program of `function`, whose result and gradients are checked against eager mode."""
    programs = []

    def backend(module, examples):
        programs.append(as_program(module, examples, {}))
        programs[-1].target = dataclasses.replace(local_target("fp32", CPU), **target)
        run_passes(programs[-1], passes)
        return fx.GraphModule(module, programs[-1].graph).forward

    def outcome(run):
        torch.manual_seed(1)
        result = run(*inputs)
        trained = [tensor for tensor in inputs if tensor.requires_grad]
        grad = torch.randn(result.shape)
        return result, torch.autograd.grad(result, trained, grad, materialize_grads=True)

    found = outcome(Traced(function, backend))
    torch.testing.assert_close(found, outcome(function), atol=tolerance, rtol=tolerance)
    (program,) = programs
    return program


def native_ops(program):
    return [op_name(node) for node in program.nodes if isinstance(node.target, Op)]


def all_ops(program):
    return {op_name(node) for node in program.nodes}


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
    program = rewritten(function, pointwise_inputs())
    (op,) = native_ops(program)
    assert op.endswith(expected)
    assert not all_ops(program) & {"mul", "mean", "cat", "div"}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_computes_something_else_is_left(name):
    assert native_ops(rewritten(LOOK_ALIKES[name], pointwise_inputs())) == []


def test_a_trained_weight_stays_outside_its_norm():
    x, y, weight, table = pointwise_inputs()
    program = rewritten(FUSED["rsqrt"][0], (x, y, weight.requires_grad_(), table))
    assert native_ops(program) == ["frozen_rms_norm"]
    assert "mul" in all_ops(program)


def attention_inputs():
    torch.manual_seed(0)
    tensors = [torch.randn(2, heads, 7, 8, requires_grad=True) for heads in (6, 3, 3)]
    return *tensors, torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)


def expanded(heads):
    return heads[:, :, None].expand(2, 3, 2, 7, 8).reshape(2, 6, 7, 8)


def tiled(heads):
    return heads[:, None].expand(2, 2, 3, 7, 8).reshape(2, 6, 7, 8)


def interleaved(heads):
    return heads.repeat_interleave(2, dim=1)


@pytest.mark.parametrize(
    ("of_keys", "of_values", "key_heads"),
    [(expanded, expanded, 3), (interleaved, expanded, 3), (tiled, tiled, 6), (expanded, tiled, 6)],
)
def test_heads_that_repeat_in_a_row_are_read_once(of_keys, of_values, key_heads):
    def function(query, key, value, mask):
        return F.scaled_dot_product_attention(query, of_keys(key), of_values(value), mask)

    program = rewritten(function, attention_inputs())
    (attention,) = (node for node in program.nodes if op_name(node) == "native_attention")
    assert [type_of(each).shape[1] for each in attention.args[1:3]] == [key_heads] * 2


def test_a_mask_is_read_once_and_views_of_the_result_still_work():
    def function(query, key, value, mask):
        for scale in (0.3, None):
            query = F.scaled_dot_product_attention(
                query=query, key=key, value=value, attn_mask=mask, scale=scale, enable_gqa=True
            )
        return query.view(12, 7, 8)

    program = rewritten(function, attention_inputs())
    assert native_ops(program) == ["build_token_layout", *["native_attention"] * 2]


@pytest.mark.parametrize("reason", ["dropout", "added to the scores"])
def test_what_stays_with_torch_is_reported_and_not_narrowed_under_int16(reason):
    def function(query, key, value, mask):
        options = {"dropout_p": 0.5} if reason == "dropout" else {"attn_mask": mask.float()}
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

    passes = (*PASSES, NarrowInteriors())
    program = rewritten(function, attention_inputs(), passes, compute_dtype=torch.int16)
    assert native_ops(program) == []
    (skip,) = program.skipped
    assert reason in skip.reason


def test_the_native_attention_is_narrowed_under_int16():
    def function(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    passes = (*PASSES, NarrowInteriors())
    program = rewritten(
        function, attention_inputs(), passes, tolerance=3e-2, compute_dtype=torch.int16
    )
    (attention,) = (node for node in program.nodes if op_name(node) == "native_attention")
    assert {type_of(each).dtype for each in (attention, *attention.args[:3])} == {torch.bfloat16}


def test_the_pytorch_kernel_gets_no_native_op(monkeypatch):
    def function(query, key, value, mask):
        gated = F.silu(key) * value
        return F.scaled_dot_product_attention(query, key, gated, mask, enable_gqa=True)

    monkeypatch.setenv("LORAPASS_KERNEL", "pytorch")
    assert native_ops(rewritten(function, attention_inputs())) == []
