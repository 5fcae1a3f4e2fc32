"""`inspect` tells what `transform` does, without weights."""

import json

import pytest
import torch
from torch import nn

import lorapass
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    tiny_model("llama").config.save_pretrained(folder)
    return lorapass.inspect(folder, lorapass.Plan(rank=5, targets=["q_proj", "up_proj"]))


def test_every_linear_is_a_site(report):
    data = json.loads(json.dumps(report.to_dict()))
    sites = {site["name"]: (site["format"], site["rank"]) for site in data["sites"]}
    linears = [n for n, m in tiny_model("llama").named_modules() if isinstance(m, nn.Linear)]
    assert list(sites) == linears
    assert sites["model.layers.1.self_attn.q_proj"] == ("nf4", 5)
    assert sites["model.layers.1.self_attn.k_proj"] == ("nf4", 0)
    assert sites["lm_head"] == ("none", 0)
    ((name, reason),) = [(skip["name"], skip["reason"]) for skip in data["skipped"]]
    assert name == "lm_head"
    assert "output head" in reason
    assert [len(group) for group in data["fused"]] == [3, 2, 3, 2]


def test_the_table_folds_layers(report):
    assert "model.layers.*.mlp.up_proj (x2)" in str(report)


def test_graphs_before_and_after_a_pass(report):
    before, after = report.graph_text("fuse-loss").split("== after")
    assert ("cross_entropy(" in before, "head_loss<" in before) == (True, False)
    assert ("cross_entropy(" in after, "head_loss<" in after) == (False, True)
    with pytest.raises(lorapass.LorapassError, match="Did you mean 'fuse-loss'"):
        report.graph_text("fuse-los")


def test_it_changes_nothing_and_agrees_with_transform():
    model, plan = tiny_model("gpt2", num_hidden_layers=1), lorapass.Plan(quant="int8")
    weights, random_state = model.state_dict(), torch.get_rng_state()
    before = lorapass.inspect(model, plan).to_dict()
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert lorapass.inspect(lorapass.transform(model, plan)).to_dict() == before


def test_names_cannot_steer_a_terminal():
    model = nn.Sequential()
    model.add_module("\x1b[2Jname", nn.Linear(4, 3))
    assert "\x1b" not in str(lorapass.inspect(model))
