"""`verify` of modules that return no loss, or numbers that are none."""

import pytest
import torch
from torch import nn

import lorapass
from lorapass.verifying.objective import returns_a_loss

EXACT = lorapass.Plan(rank=2, precision="fp32", quant="none")


class TwoLayers(nn.Module):
    def __init__(self, returned):
        super().__init__()
        self.first, self.second, self.returned = nn.Linear(8, 8), nn.Linear(8, 8), returned

    def forward(self, x):
        hidden = self.first(x.mul_(2))
        return self.returned(hidden, self.second(hidden))


@pytest.mark.parametrize(
    ("returned", "is_loss"),
    [
        (lambda hidden, y: (y, y.square().mean()), True),
        (lambda hidden, y: {"y": y, "loss": hidden.mean()}, True),
        (lambda hidden, y: (y, hidden.square().mean()), False),
        (lambda hidden, y: (y, (y > 0).sum()), False),
        (lambda hidden, y: (y, (y > 0).float().mean()), False),
        (lambda hidden, y: (y, y.detach().norm()), False),
    ],
    ids=["loss", "named", "auxiliary", "count", "metric", "detached"],
)
@torch.compiler.set_stance("force_eager")
def test_only_a_loss_is_taken_for_one(returned, is_loss):
    model = TwoLayers(returned)
    assert returns_a_loss(model, {"x": torch.ones(3, 8)}) == is_loss
    assert lorapass.verify(model, EXACT)


@torch.compiler.set_stance("force_eager")
def test_a_model_that_writes_to_its_input_leaves_the_example_alone():
    model, x = TwoLayers(lambda hidden, y: y), torch.ones(3, 8)
    assert lorapass.verify(model, EXACT, batch={"x": x})
    lorapass.transform(model, EXACT, example=(x,))
    assert x.eq(1).all()
