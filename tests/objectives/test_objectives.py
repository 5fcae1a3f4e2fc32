"""Each objective's loss, gradients and metrics against TRL's on PEFT, under each layout."""

import functools
import math
import pickle

import pytest
import torch

import lorapass
from lorapass import LorapassError
from lorapass.objectives import DPO, GRPO, KTO, ORPO
from tests.objectives.cases import check_case, model_and_reference
from tests.objectives.layouts import check_layouts
from tests.objectives.peer import case_of
from tests.support.models import ragged_batch, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import randomize_adapter

NAMES = ("DPO", "KTO", "ORPO", "GRPO")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda name: case_of(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def models(cases):
    return model_and_reference(cases("DPO"))


@pytest.mark.parametrize("name", NAMES)
def test_an_objective_matches_trl(name, cases, models):
    check_case(cases(name), *models)


@pytest.mark.slow
def test_all_objectives_match_trl_under_each_layout(cases):
    run_ranks(2, check_layouts, pickle.dumps([cases(name) for name in NAMES]))


@pytest.mark.slow
def test_dpo_starts_at_ln_2_at_the_default_precision_and_in_spite_of_dropout():
    plain = tiny_model("gpt2", num_hidden_layers=1, resid_pdrop=0.2)
    model, batch = lorapass.transform(plain, lorapass.Plan(dropout=0.3)), ragged_batch((9, 6, 8, 7))
    randomize_adapter(model)
    loss, _ = DPO().step(model, batch, lorapass.reference(model))
    assert loss.item() == pytest.approx(math.log(2), abs=1e-4)
    assert plain.transformer.h[0].mlp.dropout.p == 0.2
    assert plain.transformer.h[0].mlp.c_fc.weight_salt is not None


@pytest.mark.parametrize(
    ("objective", "extra", "cause"),
    [
        (ORPO(), {}, "3 rows, but ORPO takes 2"),
        (KTO(), {}, "needs 'desirable'"),
        (KTO(), {"desirable": [1, -1, 1]}, "'desirable' holds -1"),
        (GRPO(3), {"rewards": [0, 1, 2], "sampled": torch.zeros(3, 1)}, "shaped like the labels"),
        (GRPO(2), {"rewards": [0, 1, 2]}, "3 rows, but GRPO takes 2"),
        (GRPO(3), {"rewards": torch.ones(2)}, "needs 'rewards'"),
        (GRPO(3), {"rewards": [0, math.nan, 2]}, "'rewards' is nan in row 1"),
        (GRPO(3), {"labels": None}, "needs 'labels'"),
    ],
)
def test_a_bad_batch_is_named(objective, extra, cause, models):
    with pytest.raises(LorapassError, match=cause):
        objective.step(models[0], ragged_batch() | extra, models[1])


def test_bad_settings_are_named(models):
    for make, cause in [
        (lambda: DPO(beta=0), "beta=0"),
        (lambda: KTO(desirable_weight=math.nan), "desirable_weight=nan"),
        (lambda: GRPO(generations=1), "generations=1"),
        (lambda: DPO().step(models[0], ragged_batch((5, 4))), "lorapass.reference"),
    ]:
        with pytest.raises(LorapassError, match=cause):
            make()
