"""Only Dynamo makes the op that holds a checkpoint's graph, so this test traces."""

import torch
from torch.utils.checkpoint import checkpoint

from lorapass.capture.dynamo import as_program
from lorapass.passes.canonicalize.inline_checkpoints import InlineCheckpoints
from lorapass.passes.manager import run_passes
from lorapass.passes.recompute import Recompute
from tests.passes.programs import ops_of, tensor


def nested(x):
    def outer(y):
        return checkpoint(torch.sin, y.exp(), use_reentrant=False)

    return checkpoint(outer, x.tanh(), use_reentrant=False).cos()


def test_checkpoints_are_opened_and_recompute_closes_the_outer_one_again():
    seen = {}

    def backend(module, inputs):
        passes = [InlineCheckpoints(), Recompute(everything=False)]
        run_passes(as_program(module, inputs, {}), passes, lambda n, p: seen.update({n: ops_of(p)}))
        return torch.fx.GraphModule(module, module.graph).forward

    x = tensor(2, 3)
    torch.testing.assert_close(torch.compile(nested, backend=backend)(x), nested(x))
    assert seen["inline-checkpoints"] == ["tanh", "exp", "sin", "cos"]
    assert seen["recompute"] == ["tanh", "recomputed", "getitem", "cos"]
