import dataclasses

import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.ir.values import type_of
from lorapass.passes.precision.widen_activations import WidenActivations
from tests.passes.programs import CPU, LOWERING, frozen, rewrite, tensor

HALF = [tensor(2, 3, dtype=torch.bfloat16)]


def stream(x):
    return x + x.sin().exp()


def test_half_precision_is_widened_between_the_inputs_and_the_results():
    change = rewrite(stream, HALF, WidenActivations(), tolerance=3e-2)
    assert change.after == ["to", "sin", "exp", "add", "to"]
    assert type_of(change.nodes("add")[0]).dtype == torch.float32


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_write_to_embeddings_reaches_their_readers(is_returned):
    table = frozen(5, 3, dtype=torch.bfloat16)

    def function(x, ids):
        embeddings = F.embedding(ids, table)
        embeddings[1:3].copy_(x)
        return embeddings if is_returned else F.linear(embeddings, table)

    inputs = [*HALF, torch.arange(4)]
    assert not rewrite(function, inputs, *LOWERING, WidenActivations(), tolerance=3e-2).is_nothing


def test_fp32_is_left():
    assert rewrite(stream, [tensor(2, 3)], WidenActivations()).is_nothing


def test_autocast_is_left_and_reported():
    target = dataclasses.replace(CPU, autocast=True)
    change = rewrite(stream, HALF, WidenActivations(), target=target)
    assert change.is_nothing and "autocast" in change.reasons
