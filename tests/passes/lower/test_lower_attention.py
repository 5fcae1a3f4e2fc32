import dataclasses

import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.ir.target import Target
from lorapass.passes.ir.values import type_of
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.precision.narrow_interiors import NarrowInteriors
from tests.passes.programs import CPU, rewrite

INT16 = dataclasses.replace(CPU, compute_dtype=torch.int16)


def lowered(function, inputs, *later_passes, **options):
    return rewrite(function, inputs, Simplify(), LowerAttention(), *later_passes, **options)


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

    change = lowered(function, attention_inputs())
    (attention,) = change.nodes("native_attention")
    assert [type_of(each).shape[1] for each in attention.args[1:3]] == [key_heads] * 2


def test_a_mask_is_read_once_and_views_of_the_result_still_work():
    def function(query, key, value, mask):
        for scale in (0.3, None):
            query = F.scaled_dot_product_attention(
                query=query, key=key, value=value, attn_mask=mask, scale=scale, enable_gqa=True
            )
        return query.view(12, 7, 8)

    change = lowered(function, attention_inputs())
    assert change.own_ops == ["build_token_layout", *["native_attention"] * 2]


@pytest.mark.parametrize("reason", ["dropout", "added to the scores"])
def test_what_stays_with_torch_is_reported_and_not_narrowed_under_int16(reason):
    def function(query, key, value, mask):
        options = {"dropout_p": 0.5} if reason == "dropout" else {"attn_mask": mask.float()}
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

    change = lowered(function, attention_inputs(), NarrowInteriors(), target=INT16)
    assert change.own_ops == []
    (skip,) = change.program.skipped
    assert reason in skip.reason


def test_the_native_attention_is_narrowed_under_int16():
    def function(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    change = lowered(function, attention_inputs(), NarrowInteriors(), target=INT16, tolerance=3e-2)
    (attention,) = change.nodes("native_attention")
    assert {type_of(each).dtype for each in (attention, *attention.args[:3])} == {torch.bfloat16}


def test_the_pytorch_kernel_keeps_torchs_attention():
    def function(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    assert lowered(function, attention_inputs(), target=Target()).is_nothing
