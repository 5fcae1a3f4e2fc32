import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.ir.target import Target
from lorapass.passes.lower.detect_causal_masks import DetectCausalMasks
from lorapass.passes.manager import run_passes
from tests.passes.programs import GPU, program_of, rewrite, tensor

CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()


def two_layers(x, mask):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x, mask)
    return x


def detected(mask, target, runs=True):
    inputs = [tensor(1, 2, 5, 8), mask]
    return rewrite(two_layers, inputs, DetectCausalMasks(), target=target, runs=runs)


@pytest.mark.parametrize("mask", [CAUSAL, CAUSAL.triu(-1)], ids=["causal", "window"])
def test_a_mask_is_checked_once(mask):
    assert detected(mask, Target()).after.count("is_causal_mask") == 1


def test_an_added_mask_is_left_and_a_gpu_is_not_made_to_wait():
    assert detected(CAUSAL.float(), Target()).is_nothing
    assert detected(CAUSAL, GPU, runs=False).is_nothing


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(("window", "is_causal"), [(7, True), (3, False)])
def test_only_a_triangle_becomes_is_causal(window, is_causal, monkeypatch):
    mask = torch.ones(7, 7, dtype=torch.bool).tril().triu(1 - window)
    inputs = *(torch.randn(2, heads, 7, 8) for heads in (4, 2, 2)), mask
    (program, _), expected = program_of(attend, inputs, Target()), attend(*inputs)
    run_passes(program, [DetectCausalMasks()])
    masks, torchs = [], F.scaled_dot_product_attention

    def recording(*arguments, **options):
        masks.append(arguments[3])
        return torchs(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    torch.testing.assert_close(fx.GraphModule(program.module, program.graph)(*inputs), (expected,))
    assert [each is None for each in masks] == [is_causal]
