from lorapass.passes.canonicalize.expand_dora import ExpandDora
from lorapass.passes.canonicalize.lift_linears import LiftLinears
from lorapass.passes.lower.lower_linears import LowerLinears
from tests.passes.programs import BoundLinear, rewrite, tensor


def test_dora_becomes_a_plain_linear_and_a_rescaling():
    linear, passes = BoundLinear(64, 8, dora=True), (LiftLinears(), ExpandDora(), LowerLinears())
    change = rewrite(linear, [tensor(3, 64)], *passes)
    assert sorted(change.after) == ["add", "getitem", "lora_linears", "mul", "sub"]


def test_a_plain_adapter_is_left():
    passes = LiftLinears(), ExpandDora()
    assert rewrite(BoundLinear(64, 8), [tensor(3, 64)], *passes, runs=False).is_nothing
