"""Experts in real processes, against plain autograd."""

import pytest
import torch

import lorapass
from lorapass.execution.compiled_model import compiled_of
from tests.end_to_end.experts.checks import sparse_model, sparse_pair
from tests.end_to_end.parallel.checks import frozen_bytes
from tests.support.models import quick_and_slow, ragged_batch
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_grads, assert_same_step, relative_error

BALANCED = {"router_aux_loss_coef": 2.0, "output_router_logits": True}


def check_steps(family, way, config, settings):
    """Returns the role of each stack, and the bytes that this rank holds of it."""
    model, reference = sparse_pair(family, way, config, **settings)
    assert_same_step(model, reference, ragged_batch((13, 7, 10, 3, 12)))
    assert_same_step(model, reference, ragged_batch((3, 2), seed=1))
    with torch.no_grad():
        expected = reference.model.eval()(**ragged_batch()).logits
        assert (
            relative_error(lorapass.merge(model).eval()(**ragged_batch()).logits, expected) < 1e-4
        )
        if "pp" not in settings:
            with torch.compiler.set_stance("force_eager"):
                assert relative_error(model.eval()(**ragged_batch()).logits, expected) < 1e-4
    stacks = [each for each in compiled_of(model).decisions.sites if each.site.experts]
    owners = {model.get_submodule(each.parameter.rpartition(".")[0]) for each in stacks}
    roles = [each.site.sharding and each.site.sharding.role for each in stacks]
    return roles, sum(map(frozen_bytes, owners))


CASES = [(family, 2, sp) for family in ("mixtral", "qwen3-moe", "olmoe") for sp in (False, True)]
CASES += [("gpt-oss", 3, True), ("llama4", 2, True), ("deepseek3", 2, True)]


@pytest.mark.parametrize(("family", "tp", "sp"), quick_and_slow(CASES, [("qwen3-moe", 2, True)]))
def test_tensor_parallel(family, tp, sp):
    config = BALANCED if family != "deepseek3" else {}
    whole = lorapass.transform(sparse_model(family), lorapass.Plan(precision="fp32"))
    whole_bytes = sum(frozen_bytes(m) for n, m in whole.named_modules() if n.endswith(".experts"))
    for roles, held in run_ranks(tp, check_steps, family, None, config, {"tp": tp, "sp": sp}):
        assert roles == ["column", "row"]
        assert held < 0.7 * whole_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "config", "settings"),
    [
        ("eager", {}, {"tp": 2}),
        ("batched_mm", {}, {"tp": 2, "sp": True}),
        (None, BALANCED, {"tp": 2, "sp": True, "recompute": "full", "quant": "none"}),
        (None, {"num_hidden_layers": 2}, {"pp": 2, "microbatches": 2}),
        (None, {"num_hidden_layers": 2, **BALANCED}, {"pp": 2}),
        (None, {}, {"dp": 2}),
    ],
)
def test_other_layouts(way, config, settings):
    run_ranks(2, check_steps, "mixtral", way, config, settings)


def gradients_with_dropout(settings):
    model, _ = sparse_pair("mixtral", dropout=0.3, **settings)
    lorapass.step(model, ragged_batch())
    return {key: grad.numpy() for key, grad in lorapass.adapter_state(model, grads=True).items()}


@pytest.mark.slow
def test_dropout_is_that_of_one_process():
    sharded = run_ranks(2, gradients_with_dropout, {"tp": 2, "sp": True, "recompute": "full"})[0]
    both = (sharded, gradients_with_dropout({}))
    assert_same_grads(*({k: torch.from_numpy(v) for k, v in grads.items()} for grads in both))


@pytest.mark.slow
def test_adapters_add_no_collective_to_a_layer():
    def collectives(targets):
        plan = lorapass.Plan(tp=2, targets=targets)
        report = lorapass.inspect(sparse_model("mixtral"), plan).to_dict()
        assert [s["shard"] for s in report["sites"] if len(s["shape"]) == 3] == ["column", "row"]
        return [(each["kind"], each["phase"]) for each in report["collectives"]]

    assert collectives("all-linear") == collectives(["q_proj"])
    assert ("all-gather", "forward") not in collectives("all-linear")[:-2]
