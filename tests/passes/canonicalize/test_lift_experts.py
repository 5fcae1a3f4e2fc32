import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.lift_experts import LiftExperts
from tests.passes.programs import frozen, rewrite, tensor

INPUTS = [tensor(3, 4, 8), frozen(3, 5, 8), torch.tensor([2, 0, 2])]
SPELLINGS = {
    "bmm": lambda x, w, picks: torch.bmm(x, w.mT),
    "einsum": lambda x, w, picks: torch.einsum("eti,eoi->eto", x, w),
    "picked": lambda x, w, picks: x @ w[picks].transpose(1, 2),
    "one expert": lambda x, w, picks: F.linear(x, w[1]),
}
LOOK_ALIKES = {
    "two activations": lambda x, w, picks: torch.bmm(x, x.mT),
    "computed stack": lambda x, w, picks: torch.bmm(x, w.exp().mT),
    "summed over experts": lambda x, w, picks: torch.einsum("eti,eoi->to", x, w),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_op(name):
    assert rewrite(SPELLINGS[name], INPUTS, LiftExperts()).after == ["lifted_expert_linear"]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_another_product_is_left(name):
    assert rewrite(LOOK_ALIKES[name], INPUTS, LiftExperts()).is_nothing
