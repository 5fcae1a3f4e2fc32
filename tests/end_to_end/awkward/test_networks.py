"""Each network is right or refused with the reason: never wrong in silence."""

import pytest
import torch

import lorapass
from tests.end_to_end.awkward.checks import RIGHT, check_slope_under_dropout, outcome, transformed
from tests.end_to_end.awkward.networks import CASES
from tests.support.models import quick_and_slow
from tests.support.ranks import run_ranks

WRITES = ("clamps_data", "scales_in_place", "zeroes_a_view", "assigns_data", "assigns_a_weight")
REFUSED = {
    **dict.fromkeys(WRITES, "cannot be written to"),
    "differentiates_twice": "first derivatives only",
}
# The dry run that chooses shards and stages has no gradients, and no weights to write to.
NO_DRY_RUN = ("clamps_data", "scales_in_place", "differentiates_once", "differentiates_twice")
REFUSED_BY_TP = {**REFUSED, **dict.fromkeys(NO_DRY_RUN, "no guessed input runs")}
NO_ONE_GRAPH = (
    *("breaks_inside_a_region", "carries_a_weight_over_a_break", "backward_hooks"),
    *("assigns_data", "assigns_a_weight"),
)
REFUSED_BY_PP = {
    **REFUSED_BY_TP,
    **dict.fromkeys(NO_ONE_GRAPH, "pp needs the model as one graph"),
    "reads_rows_and_norms": "more stages than",
}
QUICK = (
    *("reads_without_gradient", "multihead_attention", "holds_a_weight_twice"),
    *("zeroes_a_view", "reverses_a_weights_gradient", "differentiates_twice"),
)
WITH_DROPOUT = (
    *("reads_slices", "reads_transposed", "multihead_attention", "shares_a_linear"),
    *("loops_over_tokens", "checkpoints_reentrantly", "masked_subclass"),
)


def assert_as_expected(name, found, refused=REFUSED):
    assert refused[name] in found if name in refused else found == RIGHT, f"{name}: {found}"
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


def check_on_a_rank(refused, names, **settings):
    for name in names:
        assert_as_expected(name, outcome(name, **settings), refused)
    for name in WITH_DROPOUT:
        check_slope_under_dropout(name, **settings)


@pytest.mark.slow
def test_sharded():
    run_ranks(2, check_on_a_rank, REFUSED_BY_TP, list(CASES), tp=2, sp=True)


@pytest.mark.slow
def test_in_stages():
    # Only the stage that writes would raise, and the other would wait for it.
    names = [name for name in CASES if name != "zeroes_a_view"]
    run_ranks(2, check_on_a_rank, REFUSED_BY_PP, names, pp=2)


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


def test_only_a_clamp_that_changes_nothing_is_allowed():
    layer = transformed("shares_a_block").first.up
    layer.weight.data.clamp_(-100, max=100)
    with pytest.raises(lorapass.LorapassError, match="cannot be written to"):
        layer.weight.data.clamp_(-0.01, 0.01)
