import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.fuse.fuse_loss import FuseLoss
from tests.passes.programs import LOWERING, frozen, rewrite, tensor

HEAD, LABELS = frozen(11, 8), torch.tensor([[3, -100, 10], [0, 7, 7]])
FUSED = {
    "flattened": lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "classes first": lambda y, labels: F.cross_entropy(y.transpose(1, 2), labels, reduction="sum"),
    "shifted": lambda y, labels: F.cross_entropy(y[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "capped": lambda y, labels: F.cross_entropy(((y / 2).tanh() * 2).transpose(1, 2), labels),
}
# By a word of the reason that is reported.
LEFT_ALONE = {
    "smooths": lambda y, labels: F.cross_entropy(y.transpose(1, 2), labels, label_smoothing=0.1),
    "straight from": lambda y, labels: F.cross_entropy(y.sin().transpose(1, 2), labels),
    "without a softmax": lambda y, labels: F.nll_loss(y.transpose(1, 2), labels),
    "reads them too": lambda y, labels: F.cross_entropy(y.transpose(1, 2), labels) + y.mean(),
}


def fused(loss):
    def function(x, labels):
        return loss(F.linear(x, HEAD), labels)

    return rewrite(function, [tensor(2, 3, 8), LABELS], *LOWERING, FuseLoss())


@pytest.mark.parametrize("name", FUSED)
def test_the_head_joins_its_loss(name):
    after = fused(FUSED[name]).after
    assert after[-1] == "head_loss" and not {"lora_linears", "cross_entropy"} & set(after)


def test_logits_that_are_returned_become_lazy():
    after = fused(lambda y, labels: (FUSED["flattened"](y, labels), y)).after
    assert {"deferred", "head_loss"} <= set(after) and "lora_linears" not in after


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_another_loss_is_left_and_reported(reason):
    change = fused(LEFT_ALONE[reason])
    assert change.is_nothing and reason in change.reasons
