import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.canonicalize.simplify import Simplify
from tests.passes.programs import rewrite, tensor


def added_in_place(x):
    return x.exp().mul(2).add_(x)


def added_after_a_read(x):
    y = x * 2
    return y.sum() + y.add_(x)


SIMPLIFIED = {
    "cast to its own dtype": (lambda x: x.to(torch.float32).exp(), ["exp"]),
    "dropout of nothing": (lambda x: F.dropout(x, 0.0).exp(), ["exp"]),
    "dropout in eval mode": (lambda x: F.dropout(x, 0.5, training=False).exp(), ["exp"]),
    "known size": (lambda x: x.view(x.size(1), -1), ["view"]),
    "view as another": (lambda x: x.flatten().view_as(x), ["flatten", "view"]),
    "max of two": (lambda x: torch.max(x, x.sin()), ["sin", "maximum"]),
    "unseen write": (added_in_place, ["exp", "mul", "add"]),
}
LEFT_ALONE = {
    "cast": lambda x: x.to(torch.bfloat16),
    "copy": lambda x: x.to(torch.float32, copy=True),
    "dropout": lambda x: F.dropout(x, 0.5),
    "max along a dim": lambda x: torch.max(x, 1)[0],
    "write after a read": added_after_a_read,
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_what_changes_nothing_goes(name):
    function, expected = SIMPLIFIED[name]
    change = rewrite(function, [tensor(2, 3)], Simplify())
    assert change.before != change.after == expected


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_has_an_effect_stays(name):
    assert rewrite(LEFT_ALONE[name], [tensor(2, 3)], Simplify()).is_nothing
