"""The native attention against torch's in float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from lorapass.runtime.kernels.by_name import native_family
from lorapass.runtime.kernels.cpu.attention import AttentionKernel, AttentionTensors
from lorapass.runtime.kernels.select import native_kernels
from lorapass.runtime.ops.attention.native import NativeAttention
from lorapass.runtime.ops.token_layout import BuildTokenLayout
from tests.support.gradients import assert_matches, result_and_grads

# Bounds on the error of a whole tensor, relative to its norm.
ROUNDED = {torch.int16: 6e-4, torch.bfloat16: 8e-3}


def heads(rng, batch, count, tokens, width, dtype):
    layout = rng.choice(["by head", "by token", "sliced", "by feature"])
    if layout == "by head":
        return torch.randn(batch, count, tokens, width).to(dtype)
    if layout == "by feature":
        return torch.randn(batch, count, width, tokens).to(dtype).mT
    whole = torch.randn(batch, tokens, count, width + 3 * (layout == "sliced")).to(dtype)
    return whole[..., :width].transpose(1, 2)


def random_mask(rng, batch, queries, keys):
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    edges = torch.randint(keys + 1, (batch, 1, 1, 1))
    firsts, ends = torch.randint(keys + 1, (2, batch, 1, queries, 1))
    return rng.choice(
        [
            (key <= query) & (key > query - rng.randint(1, 120)),
            (key <= query) & (key < edges),
            (key <= query) & (key >= edges),
            (key <= query) & ((key < edges) == (query < edges)),
            key < edges,
            (key >= firsts) & (key < ends),
        ]
    )


def layout_of(mask, inputs):
    (rows, _, queries, _), keys = inputs[0].shape, inputs[1].shape[2]
    return None if mask is None else BuildTokenLayout()((rows, queries, keys), [], [], mask)


def check(operations, inputs, mask=None, is_causal=False, scale=None, label=""):
    op = functools.partial(
        NativeAttention(operations.name, is_causal), mask=layout_of(mask, inputs), scale=scale
    )

    def formula(*tensors):
        return F.scaled_dot_product_attention(
            *tensors, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )

    assert_matches(op, formula, inputs, label)


@pytest.fixture(params=ROUNDED, ids=str)
def compute_dtype(request, operations):
    if request.param not in native_kernels()[operations.name].compute_dtypes:
        pytest.skip(f"{operations.name} has no {request.param}")
    return request.param


def rounding_errors(operations, compute_dtype, inputs, grad, mask=None):
    """Of the result and of each gradient, against float64."""
    op = functools.partial(
        NativeAttention(operations.name, False, compute_dtype), mask=layout_of(mask, inputs)
    )
    formula = functools.partial(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    found = map(torch.detach, result_and_grads(op, inputs, grad))
    exact = map(torch.detach, result_and_grads(formula, [each.double() for each in inputs], grad))
    return [
        float((a - b).norm() / b.norm().clamp_min(1e-300))
        for a, b in zip(found, exact, strict=True)
    ]


def test_random_cases_in_sixteen_bits(operations, compute_dtype):
    stays_in_fp32 = operations.name == "avx512"
    least, most = (0, 1e-5) if stays_in_fp32 else (1e-5, ROUNDED[compute_dtype])
    for seed in range(30):
        rng = random.Random(seed)
        torch.set_num_threads(rng.choice([1, 1, 3]))
        batch, key_heads, group = (rng.randint(1, 3) for _ in range(3))
        queries = rng.randint(64, 230)
        keys = rng.choice([queries, rng.randint(20, 230)])
        width, value_width = rng.choice([5, 12, 64, 83]), rng.choice([64, rng.randint(3, 70)])
        inputs = (
            heads(rng, batch, key_heads * group, queries, width, torch.float32),
            heads(rng, batch, key_heads, keys, width, torch.float32),
            heads(rng, batch, key_heads, keys, value_width, torch.float32),
        )
        mask = random_mask(rng, batch, queries, keys) if rng.random() < 0.8 else None
        grad = torch.randn(batch, key_heads * group, queries, value_width)
        errors = rounding_errors(operations, compute_dtype, inputs, grad, mask)
        assert least < max(errors) < most, f"seed {seed}"


@pytest.mark.parametrize("size", [1e-25, 1, 1e15])
def test_sixteen_bits_suit_any_magnitude_and_equal_values(operations, compute_dtype, size):
    query, key = torch.randn(2, 1, 2, 200, 16)
    value, grad = torch.randn(2, 1, 2, 200, 16)
    # Even weights on equal values give the largest integer sums.
    query[:, 0], value[:, 0], grad[:, 0] = 0, 1, 1
    errors = rounding_errors(operations, compute_dtype, [query, key, value], grad * size)
    assert max(errors) < ROUNDED[compute_dtype]


def test_in_sixteen_bits_no_query_feels_a_key_that_it_does_not_see(operations, compute_dtype):
    inputs, attend = (
        torch.randn(3, 1, 2, 150, 16),
        NativeAttention(operations.name, True, compute_dtype),
    )
    before = attend(*inputs)
    inputs[:, :, :, 101:] *= 1000
    assert torch.equal(attend(*inputs)[:, :, :101], before[:, :, :101])
    inputs[1, :, :, 120, 3] = torch.nan
    assert torch.equal(attend(*inputs)[0, 0].isnan().all(1), torch.arange(150) >= 120)


def test_random_cases(operations, notices):
    for seed in range(60):
        rng = random.Random(seed)
        torch.set_num_threads(rng.choice([1, 1, 3]))
        batch, key_heads, group = (rng.randint(1, 3) for _ in range(3))
        queries = rng.choice([rng.randint(1, 9), rng.randint(10, 230)])
        keys = rng.choice([queries, queries, rng.randint(1, 230)])
        width = rng.choice([1, 5, 12, 32, 64, 83])
        value_width = rng.choice([width, width, rng.randint(1, 70)])
        dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
        inputs = (
            heads(rng, batch, key_heads * group, queries, width, dtype),
            heads(rng, batch, key_heads, keys, width, dtype),
            heads(rng, batch, key_heads, keys, value_width, dtype),
        )
        mask = random_mask(rng, batch, queries, keys) if rng.random() < 0.7 else None
        is_causal = mask is None and rng.random() < 0.7
        check(operations, inputs, mask, is_causal, rng.choice([None, 0.1]), f"seed {seed}")
    assert notices() == []


@pytest.mark.parametrize(
    ("batch", "count", "queries", "keys"), [(0, 2, 5, 5), (2, 0, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)]
)
def test_nothing_to_attend_gives_zeros(operations, batch, count, queries, keys):
    inputs = [torch.randn(batch, count, tokens, 8) for tokens in (queries, keys, keys)]
    found = result_and_grads(NativeAttention(operations.name), inputs, torch.ones_like(inputs[0]))
    for result, like in zip(found, [inputs[0], *inputs], strict=True):
        assert torch.equal(result, torch.zeros_like(like))


def test_one_row_of_keys_serves_a_batch(operations):
    check(operations, [torch.randn(batch, 2, 9, 8) for batch in (3, 1, 1)], is_causal=True)


def test_scores_far_from_zero_neither_overflow_nor_vanish(operations):
    query, value = torch.ones(2, 1, 3, 1), torch.randn(2, 1, 200, 4)
    key = torch.stack([torch.arange(200.0) * 1000, -1000 - torch.arange(200.0) * 1000])
    result = NativeAttention(operations.name)(query, key.view(2, 1, 200, 1), value)
    assert torch.equal(result[:, 0, 0], torch.stack([value[0, 0, -1], value[1, 0, 0]]))


def test_a_nan_reaches_the_queries_that_see_it(operations):
    query, key, value = torch.randn(3, 1, 1, 20, 8)
    key[0, 0, 12, 3] = torch.nan
    result = NativeAttention(operations.name, is_causal=True)(query, key, value)
    assert torch.equal(result[0, 0].isnan().all(1), torch.arange(20) >= 12)


@pytest.mark.parametrize("shape", [(9, 9), (2, 2, 1, 9), (9, 1)], ids=["gaps", "heads", "queries"])
def test_other_masks_become_a_bias_with_a_notice(operations, notices, shape):
    mask = torch.rand(shape) < 0.6
    if len(shape) == 4:
        mask = mask.sort().values
    check(operations, list(torch.randn(3, 2, 2, 9, 8)), mask)
    (message,) = notices()
    assert "formed whole" in message


def test_threads_give_the_same_bits_each_time(operations):
    torch.set_num_threads(5)
    inputs = [torch.randn(1, count, 300, 16) for count in (4, 2, 2)]
    run = functools.partial(
        result_and_grads, NativeAttention(operations.name, True), inputs, inputs[0]
    )
    first = run()
    for _ in range(3):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)


def test_the_result_lies_by_token_and_no_scores_are_saved(operations):
    inputs = [torch.randn(2, count, 50, 4, requires_grad=True) for count in (6, 2, 2)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        result = NativeAttention(operations.name, True)(*inputs)
    assert result.transpose(1, 2).is_contiguous()
    assert saved == [2400, 800, 800, 2400, 1200]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.zeros(1, 2, 4, 8)}, "key must be"),
        ({"query": torch.zeros(1, 3, 5, 8)}, "3 heads cannot attend to 2"),
        ({"query": torch.zeros(1, 0, 5, 8)}, "0 heads cannot attend to 2"),
        ({"value": torch.zeros(1, 2, 5, 8).half()}, "value must be float32 or bfloat16"),
        ({"query": torch.zeros(1, 2, 8, 5).mT}, "contiguous in its last dimension"),
        ({"output": torch.zeros(8).expand(1, 2, 5, 8)}, "overlapping"),
    ],
)
def test_wrong_tensors_are_refused(operations, change, message):
    tensors = AttentionTensors(*torch.zeros(4, 1, 2, 5, 8))._replace(**change)
    with pytest.raises(ValueError, match=message):
        native_family(AttentionKernel, operations.name).attention(
            tensors, torch.zeros(20), 1.0, False, None
        )
