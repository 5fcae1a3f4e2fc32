"""Mixtures of experts in one process, against plain autograd."""

import pytest
import torch

import lorapass
from lorapass.execution.compiled_model import compiled_of
from tests.end_to_end.experts.checks import sparse_model, sparse_pair
from tests.end_to_end.parallel.checks import frozen_bytes
from tests.families.measuring import tiny_model_of
from tests.support.models import EXPERT_FAMILIES, quick_and_slow, ragged_batch
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    relative_error,
    stacks_of,
    transformed_pair,
)

CASES = [(family, None) for family in EXPERT_FAMILIES]
CASES += [(family, way) for family in ("mixtral", "gpt-oss") for way in ("eager", "batched_mm")]


@pytest.mark.parametrize(("family", "way"), quick_and_slow(CASES, [("olmoe", None)]))
def test_families(family, way, notices):
    model, reference = sparse_pair(family, way)
    stacks = {path for path, p in sparse_model(family).named_parameters() if p.ndim == 3}
    assert stacks_of(model).keys() == stacks != set()
    assert_same_step(model, reference, ragged_batch())
    # Two experts of six take these tokens each, so some take none.
    assert_same_step(model, reference, ragged_batch((2, 3), seed=1))
    assert not [text for text in notices() if "decoded whole" in text]


@pytest.mark.parametrize("way", ["grouped_mm", "eager", "batched_mm"])
@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss"])
def test_untraced(family, way, notices):
    model, reference = sparse_pair(family, way)
    with torch.compiler.set_stance("force_eager"):
        assert_same_step(model, reference, ragged_batch())
    prompt = {"input_ids": ragged_batch((5,))["input_ids"], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.eval().generate(**prompt), reference.model.eval().generate(**prompt))
    assert not [text for text in notices() if "decoded whole" in text]


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe", "olmoe"])
def test_they_hold_under_a_quarter_of_their_bytes(family):
    plain = sparse_model(family, num_hidden_layers=2, vocab_size=32)
    before = frozen_bytes(plain.requires_grad_(False))
    assert frozen_bytes(lorapass.transform(plain, lorapass.Plan())) < before / 4


def test_the_auxiliary_loss_with_recompute(notices):
    config = {"router_aux_loss_coef": 2.0, "output_router_logits": True}
    model, reference = sparse_pair("mixtral", config=config, recompute="full")
    assert_same_step(model, reference, ragged_batch())
    assert reference.model(**ragged_batch()).aux_loss > 0.5
    assert not [text for text in notices() if "graph" in text or "fused" in text]


@pytest.mark.slow
def test_the_auxiliary_loss_keeps_the_fused_ops():
    plain = sparse_model("olmoe", output_router_logits=True)
    graph = lorapass.inspect(plain, lorapass.Plan()).graph_text("fuse-loss").split("== after")[1]
    assert "head_loss" in graph and graph.count("= lora_experts") == 2 and "index_copy" not in graph


@pytest.mark.slow
def test_micro_batches_leave_the_auxiliary_loss_as_it_is(notices):
    model, reference = sparse_pair("mixtral", microbatches=2)
    assert_same_step(model, reference, ragged_batch())
    assert not [text for text in notices() if "runs whole" in text]
    assert_same_step(model, reference, {**ragged_batch(), "output_router_logits": True})
    assert [text for text in notices() if "runs whole" in text]


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["none", "int8", "fp4"])
def test_other_formats_and_frozen_experts(quant):
    model, reference = sparse_pair("qwen3-moe", config={"num_hidden_layers": 2}, quant=quant,
                                   targets=["q_proj", "v_proj"])  # fmt: skip
    assert_same_step(model, reference, ragged_batch())
    with torch.no_grad():
        logits = model.eval()(**ragged_batch()).logits
        assert relative_error(logits, reference.model.eval()(**ragged_batch()).logits) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "auto"])
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_half_precision(family, precision, notices):
    # With every expert chosen, rounding cannot change the routing.
    plain = sparse_model(family, num_experts_per_tok=6).bfloat16()
    model, reference = transformed_pair(plain, precision=precision)
    assert abs(lorapass.step(model, ragged_batch()) - reference.step(ragged_batch())) < 0.02
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 0.05)
    assert not [text for text in notices() if "half precision" in text]


@pytest.mark.slow
def test_a_stack_of_one():
    config = {"num_local_experts": 1, "num_experts_per_tok": 1}
    model, reference = sparse_pair("mixtral", config=config)
    assert len(stacks_of(model)) == 2
    assert_same_step(model, reference, ragged_batch())


@pytest.mark.parametrize(
    ("family", "router"), [("deepseek_v4", "mlp.gate"), ("zaya", "router_mlp.out_proj")]
)
def test_routers_whose_scores_do_not_reach_a_topk(family, router):
    model = lorapass.transform(tiny_model_of(family), lorapass.Plan())
    sites = compiled_of(model).decisions.sites
    routers = [site for site in sites if site.name.endswith(router)]
    assert routers and routers == [site for site in sites if site.is_router and "mlp" in site.name]
    assert not any(site.rank or site.site.format.is_quantized for site in routers)


@pytest.mark.parametrize("keep_experts", [False, True])
def test_the_biases_of_experts_are_not_reported_as_weights(keep_experts):
    plain = sparse_model("gpt-oss")
    plain.model.layers[0].mlp.experts.other = torch.nn.Parameter(torch.zeros(3, 5))
    model = lorapass.transform(plain, lorapass.Plan(keep_experts=keep_experts))
    skipped = compiled_of(model).decisions.skipped
    reported = [skip.name for skip in skipped if "not used as a linear's" in skip.reason]
    assert reported == ["model.layers.0.mlp.experts.other"]


def test_dora_leaves_the_experts_without_an_adapter():
    model = lorapass.transform(sparse_model("mixtral"), lorapass.Plan(dora=True))
    assert stacks_of(model) and not [k for k in lorapass.adapter_state(model) if "experts" in k]
    with pytest.raises(lorapass.LorapassError, match="DoRA is not defined for stacked experts"):
        lorapass.transform(sparse_model("mixtral"), lorapass.Plan(dora=True, targets=["down_proj"]))
