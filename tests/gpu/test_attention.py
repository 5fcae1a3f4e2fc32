"""Attention without a mask, against torch's in float64 with the mask."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lorapass.runtime.ops.attention.flash import FlashAttention, has_flash
from lorapass.runtime.ops.attention.varlen import sequences_of
from lorapass.runtime.tokens.layout import TokenLayout
from lorapass.runtime.tokens.mask import AttentionMask
from tests.gpu.conftest import HAS_GPU, needs_gpu
from tests.support.gradients import TOLERANCE, assert_matches

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def gpu_tolerances(monkeypatch):
    """A GPU's attention makes fp32 of three TF32 products, and in bf16 rounds its weights too."""
    if HAS_GPU:
        monkeypatch.setitem(TOLERANCE, torch.float32, 1e-4)
        monkeypatch.setitem(TOLERANCE, torch.bfloat16, 2e-2)


def terms_of(lengths, tokens, padding="right", window=None, pieces=None, causal=True):
    """As transformers spells them."""
    places, lengths = torch.arange(tokens), torch.tensor(lengths)[:, None]
    is_real = places < lengths if padding == "right" else places >= tokens - lengths
    key, query = places.view(1, 1, 1, -1), places.view(1, 1, -1, 1)
    comparisons = [(key, "le", query)] if causal else []
    comparisons += [(key, "gt", query - window)] if window else []
    if pieces:
        comparisons.append((key // pieces, "eq", query // pieces))
    return AttentionMask(
        len(lengths), tokens, tokens, [is_real[:, None, None], torch.tensor(True)], comparisons
    )


def mask_of(groups, batch, queries, keys):
    """What the sequences stand for, by the rule that flash attention documents."""
    seen = torch.zeros(batch * queries, batch * keys, dtype=torch.int64)
    for group in groups:
        split = group.queries.split(group.query_counts), group.keys.split(group.key_counts)
        for own_queries, own_keys in zip(*split, strict=True):
            for place, query in enumerate(own_queries):
                stop = len(own_keys) - len(own_queries) + place + 1
                span = slice(max(stop - group.window, 0), stop) if group.is_causal else slice(None)
                seen[query, own_keys[span]] += 1
    return seen


def test_random_masks_become_exactly_their_sequences():
    found = 0
    for seed in range(300):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        batch, queries = rng.randint(1, 3), rng.randint(1, 9)
        keys = rng.choice([queries, rng.randint(1, 9)])
        shapes = [(batch, 1, 1, keys), (batch, 1, queries, 1), (keys,)]
        flags = [torch.rand(s, generator=generator) < 0.85 for s in shapes if rng.random() < 0.4]
        comparisons = [
            (
                torch.arange(keys) // step if rng.random() < 0.9 else torch.arange(keys) % 3,
                rng.choice(["lt", "le", "le", "gt", "ge", "eq"]),
                torch.arange(queries)[:, None] // step + rng.randint(-2, 2),
            )
            for step in rng.choices([1, 1, 3], k=rng.randint(0, 2))
        ]
        terms = AttentionMask(batch, queries, keys, flags, comparisons)
        if (groups := sequences_of(terms)) is not None:
            found += 1
            rows = terms.dense(CPU).expand(batch, 1, queries, keys)[:, 0]
            assert torch.equal(
                mask_of(groups, batch, queries, keys), torch.block_diag(*rows.long())
            )
    assert found > 200


def restarting_positions(window=None):
    """Packed examples of 15 tokens, as transformers 5.27 spells them."""
    key, query = torch.arange(40).view(1, 1, 1, -1), torch.arange(40).view(1, 1, -1, 1)
    comparisons = [(key % 15, "le", query % 15), (key // 15, "eq", query // 15)]
    return AttentionMask(
        2, 40, 40, [], comparisons + ([(key % 15, "gt", query % 15 - window)] if window else [])
    )


CASES = {
    "restarting": restarting_positions(),
    "restarting-window": restarting_positions(window=7),
    "whole": terms_of([40, 40], 40),
    "right": terms_of([40, 1, 23], 40),
    "one-pad": terms_of([40, 39], 40),
    "left": terms_of([40, 1, 23], 40, "left"),
    "packed": terms_of([40, 40], 40, pieces=15),
    "window": terms_of([40, 40], 40, window=7),
    "window-right": terms_of([40, 9, 36], 40, window=7),
    "encoder": terms_of([40, 9], 40, causal=False),
}
UNSORTED = AttentionMask(
    2, 40, 40, [], [(torch.arange(40) % 3, "le", torch.arange(40)[:, None] % 4)]
)


def check(terms, device, dtype):
    batch, mask = terms.rows, terms.dense(CPU)
    inputs = [torch.randn(batch, 40, heads, 16).to(dtype).transpose(1, 2) for heads in (4, 2, 2)]
    assert_matches(
        lambda *qkv: FlashAttention()(
            *(t.to(device) for t in qkv), TokenLayout((batch, 40), terms), 0.3
        ).cpu(),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, scale=0.3, enable_gqa=True),
        inputs,
    )


@pytest.mark.parametrize("case", CASES)
def test_common_masks_are_never_formed(case, device, notices):
    check(CASES[case], device, torch.float32)
    assert not [message for message in notices() if "mask" in message]


def test_another_mask_is_formed_with_a_notice(device, notices):
    check(UNSORTED, device, torch.float32)
    assert any("does not fall into sequences" in message for message in notices())


@pytest.mark.parametrize(("tokens", "allowed"), [(256, True), (255, False)])
def test_cudnn_gets_only_round_lengths(tokens, allowed, monkeypatch):
    seen = []

    def attend(query, *_, **__):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return query

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    inputs = torch.zeros(3, 1, 1, tokens, 8)
    FlashAttention(is_causal=True)(*inputs)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        FlashAttention(is_causal=True)(*inputs)
    assert seen == [allowed, True]


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_torchs_flash_kernels_agree(case, device):
    if not has_flash(*torch.zeros(3, 1, 2, 40, 16, dtype=torch.bfloat16, device=device)):
        pytest.skip("this GPU has no flash attention")
    check(CASES[case], device, torch.bfloat16)
