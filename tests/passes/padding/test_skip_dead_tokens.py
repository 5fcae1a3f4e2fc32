import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.fuse.fuse_loss import FuseLoss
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
