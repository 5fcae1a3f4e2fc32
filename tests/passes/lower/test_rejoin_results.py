import torch
from torch import fx

from lorapass.passes.lower.rejoin_results import RejoinResults
from lorapass.passes.precision.widen_activations import WidenActivations
from tests.passes.programs import rewrite, tensor

X = tensor(2, 3, dtype=torch.bfloat16)


def rejoined(function):
    return rewrite(function, [X], WidenActivations(), RejoinResults(), tolerance=3e-2)


def test_the_gradient_of_what_follows_passes_through_a_returned_value():
    def function(x):
        hidden = x.sin()
        return hidden, hidden.exp().sum()

    change = rejoined(function)
    assert "rejoin" not in change.before
    hidden, loss = fx.GraphModule(change.program.module, change.program.graph)(X)
    (gradient,) = torch.autograd.grad(loss, hidden)
    torch.testing.assert_close(gradient, hidden.exp(), atol=3e-2, rtol=3e-2)


def test_a_result_that_nothing_else_reads_is_left():
    assert rejoined(lambda x: x.sin().exp()).is_nothing
