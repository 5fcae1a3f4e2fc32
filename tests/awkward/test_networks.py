"""Each network is right or refused with the reason: never wrong in silence."""

import pytest
import torch

import lorapass
from tests.awkward.checks import RIGHT, check_slope_under_dropout, outcome, transformed
from tests.awkward.networks import CASES
from tests.models import quick_and_slow
from tests.parallel.ranks import run_ranks

WRITES = ("clamps_data", "scales_in_place", "zeroes_a_view", "assigns_data", "assigns_a_weight")
REFUSED = {
    **dict.fromkeys(WRITES, "cannot be written to"),
    "differentiates_twice": "first derivatives only",
}
NO_ONE_GRAPH = (
    *("breaks_inside_a_region", "carries_a_weight_over_a_break", "backward_hooks"),
    *("spectral_norm", "differentiates_once", "differentiates_twice"),
)
QUICK = (
    *("reads_without_gradient", "multihead_attention", "holds_a_weight_twice"),
    *("zeroes_a_view", "assigns_data", "differentiates_twice"),
)
WITH_DROPOUT = (
    *("reads_slices", "reads_transposed", "multihead_attention", "shares_a_linear"),
    *("loops_over_tokens", "checkpoints_reentrantly", "masked_subclass"),
)


def assert_as_expected(name, found):
    assert REFUSED[name] in found if name in REFUSED else found == RIGHT
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", quick_and_slow(list(CASES), QUICK))
def test_traced(name):
    assert_as_expected(name, outcome(name))


@pytest.mark.parametrize("name", CASES)
def test_untraced(name):
    with torch.compiler.set_stance("force_eager"):
        assert_as_expected(name, outcome(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_recomputed(name):
    assert_as_expected(name, outcome(name, recompute="full"))


@pytest.mark.parametrize("name", quick_and_slow(WITH_DROPOUT, ["reads_slices"]))
def test_with_dropout(name):
    check_slope_under_dropout(name, recompute="full")


def outcomes(**settings):
    for name in WITH_DROPOUT:
        check_slope_under_dropout(name, **settings)
    return {name: outcome(name, **settings) for name in CASES}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"tp": 2, "sp": True}, {"pp": 2}], ids=str)
def test_on_two_ranks(settings):
    first, second = run_ranks(2, outcomes, **settings)
    assert first == second
    for name, found in first.items():
        if "pp" in settings and name in NO_ONE_GRAPH:
            assert "pp needs the model as one graph" in found
        elif name in WRITES:
            # A dry run on weights without memory cannot write to them either.
            assert "cannot be written to" in found or "no guessed input runs" in found
        else:
            assert_as_expected(name, found)


def test_a_weight_in_a_list_is_reported(notices):
    transformed("keeps_a_weight_in_a_list")
    assert any("kept: it holds the weight of first.up" in message for message in notices())


@pytest.mark.parametrize(
    "write",
    [
        torch.nn.init.zeros_,
        lambda weight: weight.detach().T[0].add_(1),
        lambda weight: weight.data.float().view(-1).__setitem__(0, 1),
        lambda weight: torch.ones(weight.shape, out=weight.data),
    ],
)
def test_a_write_from_outside_is_refused(write):
    layer = transformed("shares_a_block").first.up
    with torch.no_grad(), pytest.raises(lorapass.LorapassError, match="cannot be written to"):
        write(layer.weight)
    assert layer.weight.data.clone().zero_().sum() == 0
