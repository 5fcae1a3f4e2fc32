import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.fuse.fuse_loss import FuseLoss
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.padding.skip_dead_tokens import SkipDeadTokens
from tests.passes.programs import CPU, GPU, LOWERING, BoundLinear, frozen, rewrite, tensor

FIRST, SECOND, HEAD = BoundLinear(64, 64), BoundLinear(64, 8), frozen(11, 8)
INPUTS = [tensor(2, 3, 64), torch.tensor([[3, -100, 10], [-100, -100, 7]])]


def skipping(between, target=CPU):
    def function(x, labels):
        logits = F.linear(SECOND(between(FIRST(x) / 8)), HEAD)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    passes = (*LOWERING, FuseLoss(), SkipDeadTokens())
    change = rewrite(function, INPUTS, *passes, target=target, runs=target is CPU)
    return change, ["live" in node.kwargs for node in change.nodes("lora_linears")]


def test_linears_compute_only_the_tokens_that_the_loss_needs():
    change, skips = skipping(torch.tanh)
    assert skips == [True, True] and not change.reasons


def test_a_linear_before_an_op_that_mixes_tokens_computes_them_all():
    change, skips = skipping(lambda x: x.cumsum(1))
    assert skips == [False, True] and "cumsum may need them" in change.reasons


def test_a_gpu_computes_them_all_and_says_so():
    change, skips = skipping(torch.tanh, GPU)
    assert skips == [False, False] and "on a GPU" in change.reasons


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_whose_shape_the_graph_computes_may_mix_tokens(norm):
    _, skips = skipping(lambda x: norm(x, x.shape[1:]))
    assert skips == [False, True]
    _, skips = skipping(lambda x: norm(x, x.shape[2:]))
    assert skips == [True, True]


def test_a_logarithm_by_keyword_must_not_meet_the_zeros_of_dead_tokens():
    _, skips = skipping(lambda x: torch.log(input=x * x + x.abs().amax(-1, keepdim=True)))
    assert skips == [False, True]


MASKS = {
    "left padding": lambda key, query, real: (key <= query) & real,
    "backwards": lambda key, query, real: key >= query,
    "negated": lambda key, query, real: ~(key > query),
    "prefix": lambda key, query, real: (key <= query) | (key < 9),
    "window": lambda key, query, real: (key <= query + 1) & (query - 3 < key) & real.mT,
    "packed": lambda key, query, real: (key % 5 <= query % 5) & (key // 5 == query // 5),
    "unsorted": lambda key, query, real: key % 5 <= query % 5,
}


@pytest.mark.parametrize("mask", MASKS)
def test_the_tokens_that_labelled_ones_attend_to_stay_live(mask):
    def function(x, labels, positions, real):
        heads = (FIRST(x) / 8).view(2, 12, 4, 16).transpose(1, 2)
        sees = MASKS[mask](positions[None], positions[:, None], real[:, None, None])
        mixed = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, sees)
        logits = F.linear(SECOND(mixed.transpose(1, 2).flatten(2)), HEAD)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    positions = torch.arange(12)
    labels = torch.where((positions >= 4) & (positions < 7), positions, -100).repeat(2, 1)
    inputs = [tensor(2, 12, 64), labels, positions, positions >= torch.tensor([[0], [3]])]
    change = rewrite(function, inputs, *LOWERING, FuseLoss(), LowerAttention(), SkipDeadTokens())
    assert all("live" in node.kwargs for node in change.nodes("lora_linears"))
    assert change.nodes("live_queries")
