import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.lift_experts import LiftExperts
from lorapass.passes.fuse.fuse_routing import FuseRouting
from tests.passes.programs import frozen, rewrite, tensor

# torch's grouped_mm has a rule for types only in bf16.
HALF = {"dtype": torch.bfloat16}
PICKS, ENDS = torch.tensor([2, 0, 0, 1, 2, 1, 0, 2]), torch.tensor([3, 5, 8], dtype=torch.int32)
INPUTS = [tensor(4, 16, **HALF), frozen(3, 8, 16, **HALF), tensor(4, 2, 1, **HALF), PICKS]


def mixture(x, stack, weights, picks):
    """Each of four tokens goes through two experts. Gives the sum, and what the experts read."""
    order = picks.sort()[1]
    rows = x[order // 2]
    y = F.grouped_mm(rows, stack.mT, offs=ENDS)
    return (torch.empty_like(y).index_copy_(0, order, y).view(4, 2, 8) * weights).sum(1), rows


def fused(function):
    return rewrite(function, INPUTS, LiftExperts(), FuseRouting(), tolerance=5e-2)


def test_the_experts_gather_their_tokens_and_sum_their_results():
    change = fused(lambda x, stack, weights, picks: mixture(x, stack, weights, picks)[0])
    assert change.after == ["sort", "getitem", "floordiv", "lifted_expert_linear"]


def test_gathered_tokens_that_are_returned_stay():
    assert fused(mixture).after == [
        "sort",
        "getitem",
        "floordiv",
        "getitem",
        "lifted_expert_linear",
    ]
