import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.ir.target import Target
from lorapass.passes.lower.detect_causal_masks import DetectCausalMasks
from tests.passes.programs import GPU, rewrite, tensor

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
