"""`verify(each_pass=True)` names the first pass that changes the numbers, and no right one."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import lorapass
from lorapass.compiler.numbers_check import NumbersCheck
from lorapass.errors import PassError
from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.target import Target
from lorapass.passes.manager import run_passes
from tests.passes.models import Decoder, Experts
from tests.passes.programs import LOWERING, BoundLinear, program_of, tensor
from tests.support.models import quick_and_slow, ragged_batch, tiny_model
from tests.support.ranks import run_ranks


@dataclass(frozen=True)
class ReplaceSilu:
    """A user's pass, which puts `function` in the place of each `silu`."""

    function: object
    name = "replace-silu"

    def apply(self, program):
        for node in program.nodes:
            if op_name(node) == "silu":
                node.target, node.args, node.kwargs = self.function, node.args[:1], {}


def spelt_out(x):
    return x * x.sigmoid()


def slightly_more(x):
    return F.silu(x) * 1.002


def much_more(x):
    return F.silu(x) * 1.2


def with_a_frozen_gate(x):
    return x * x.sigmoid().detach()


def too_short(x):
    return x[..., 1:]


def fault_of(function, compute_dtype=torch.float32):
    """What the check finds, on a graph that needs no trace."""
    up, down, check = BoundLinear(64, 64), BoundLinear(64, 8), NumbersCheck()
    target = Target(compute_dtype=compute_dtype)
    program, inputs = program_of(lambda x: down(F.dropout(F.silu(up(x)))), [tensor(5, 64)], target)
    check.observe("trace", program)
    run_passes(program, [Simplify(), ReplaceSilu(function), *LOWERING], check.observe)
    state = torch.get_rng_state()
    check.before_first_call(lambda *inputs: None)(*inputs)
    assert torch.equal(state, torch.get_rng_state()) and all(x.grad is None for x in inputs)
    assert len(check.passes) == 4
    return check.fault


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_wrong_value_and_a_wrong_gradient_are_told_from_rounding(dtype):
    assert fault_of(spelt_out, dtype) is None
    assert fault_of(much_more, dtype).startswith("after replace-silu: result 0 changes")
    assert fault_of(with_a_frozen_gate, dtype).startswith("after replace-silu: the gradient of")


def test_fp32_shows_a_fault_of_two_in_a_thousand():
    assert fault_of(slightly_more).startswith("after replace-silu: result 0 changes by 2.0e-03")


def test_a_graph_that_cannot_run_is_its_passes_fault():
    with pytest.raises(PassError, match="after replace-silu: it does not run"):
        fault_of(too_short)


def verified(model, function=None, **settings):
    def with_own_pass(passes):
        return [*passes[:2], ReplaceSilu(function), *passes[2:]]

    plan, passes = lorapass.Plan(rank=4, **settings), function and with_own_pass
    return lorapass.verify(model, plan, batch=ragged_batch(), passes=passes, each_pass=True)


def test_a_users_pass_is_named_under_dropout():
    result = verified(Decoder(), with_a_frozen_gate, dropout=0.2, precision="fp32")
    assert not result and "after replace-silu: the gradient of" in str(result)


def checkpointing(model):
    model.gradient_checkpointing_enable()
    return model


RIGHT = {
    "bf16": (lambda: Decoder(checkpoints=True).bfloat16(), {"dropout": 0.2, "dora": True}),
    "experts": (lambda: Decoder(Experts).bfloat16(), {"recompute": "full"}),
    "fp16": (lambda: checkpointing(tiny_model("gpt2", n_layer=1)), {"precision": "fp16"}),
}


@pytest.mark.parametrize("case", quick_and_slow(list(RIGHT), ["bf16"]))
def test_the_standard_passes_change_nothing(case):
    build, settings = RIGHT[case]
    result = verified(build(), **settings)
    assert result.fault is None and "compared after each of" in result.subject


def check_on_ranks():
    for layout in {"tp": 2, "sp": True}, {"pp": 2, "microbatches": 2}:
        assert verified(Decoder(), dropout=0.2, **layout)
        result = verified(Decoder(), with_a_frozen_gate, precision="fp32", **layout)
        assert result.fault.startswith("after replace-silu: the gradient of")


@pytest.mark.slow
def test_on_ranks():
    run_ranks(2, check_on_ranks)
