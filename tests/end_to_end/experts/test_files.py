"""Adapters of experts beside real PEFT, and checkpoints that store each expert apart."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import lorapass
from lorapass.execution.compiled_model import compiled_of
from lorapass.export.merged_checkpoint import merge_checkpoint
from tests.end_to_end.experts.checks import sparse_model, sparse_pair
from tests.support.models import ragged_batch
from tests.support.reference import assert_same_grads, randomize_adapter

EXACT = {"quant": "none", "precision": "fp32"}
# PEFT reads the first three by their true layout, and the last as if it were transposed.
FAMILIES = ("mixtral", "qwen2-moe", "gpt-oss", "llama4")


@pytest.fixture(autouse=True)
def untraced():
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        actual, expected = (model.eval()(**ragged_batch()).logits for model in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def pefts(family, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    model = peft.get_peft_model(sparse_model(family), config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("targets", ["all-linear", ["gate_up_proj"], ["q_proj", "down_proj"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_ours(family, targets, tmp_path):
    plan = lorapass.Plan(rank=4, targets=targets, dropout=0.1, **EXACT)
    ours = lorapass.transform(sparse_model(family), plan)
    randomize_adapter(ours)
    lorapass.save_adapter(ours, tmp_path)
    theirs = peft.PeftModel.from_pretrained(sparse_model(family), tmp_path, is_trainable=True)
    assert_same_logits(ours, theirs)
    theirs(**ragged_batch()).loss.backward()
    lorapass.step(ours, ragged_batch())
    grads = {
        k.replace(".default", ""): p.grad for k, p in theirs.named_parameters() if p.requires_grad
    }
    assert any("experts" in key for key in grads)
    assert_same_grads(lorapass.adapter_state(ours, grads=True), grads)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"target_modules": "all-linear"}) for family in FAMILIES[:2]),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": ["router.weight"]}),
        *(
            ("mixtral", {"target_modules": ["q_proj", "gate"], "alpha_pattern": {key: 24}})
            for key in ("gate", "gate.weight")
        ),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        *(
            (f, {"target_modules": ["q_proj"], "target_parameters": ["down_proj", "gate_up_proj"]})
            for f in FAMILIES[2:]
        ),
    ],
)
def test_we_load_pefts(family, settings, tmp_path):
    theirs = pefts(family, tmp_path / "peft", **settings)
    plan = lorapass.Plan.from_peft(tmp_path / "peft", **EXACT)
    ours = lorapass.transform(sparse_model(family), plan)
    lorapass.load_adapter(ours, tmp_path / "peft")
    assert_same_logits(ours, theirs)
    lorapass.save_adapter(ours, tmp_path / "ours")
    assert_same_logits(
        ours, peft.PeftModel.from_pretrained(sparse_model(family), tmp_path / "ours")
    )

    sparse_model(family).save_pretrained(tmp_path / "base")
    merge_checkpoint(tmp_path / "base", tmp_path / "peft", tmp_path / "out", lorapass.Plan(**EXACT))
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": ["q_proj", "gate"], "alpha_pattern": {"gate": 3}, "rank_pattern": {"gate": 2}},
        {"targets": ["q_proj"], "target_parameters": ["gate.weight", "v_proj.weight"],
         "alpha_pattern": {"gate.weight": 3, "v_proj.weight": 5}},
        {"rank_pattern": {r"experts\..*": 2}, "alpha_pattern": {"down_proj": 3}},
    ],
)  # fmt: skip
def test_peft_scales_ours_as_we_do(settings, tmp_path):
    plan = lorapass.Plan(**settings, **EXACT)
    ours = lorapass.transform(sparse_model("mixtral"), plan)
    randomize_adapter(ours)
    lorapass.save_adapter(ours, tmp_path)
    assert_same_logits(ours, peft.PeftModel.from_pretrained(sparse_model("mixtral"), tmp_path))
    lorapass.load_adapter(ours, tmp_path)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]])
def test_a_config_without_target_parameters(targets, tmp_path, notices):
    adapter, plan = tmp_path / "adapter", lorapass.Plan(targets=targets, **EXACT)
    saved = lorapass.transform(sparse_model("mixtral"), plan)
    randomize_adapter(saved)
    lorapass.save_adapter(saved, adapter)
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    model = lorapass.transform(sparse_model("mixtral"), lorapass.Plan.from_peft(adapter, **EXACT))
    lorapass.load_adapter(model, adapter)
    assert_same_logits(model, saved)
    assert not [text for text in notices() if "adapts no expert" in text]
    sparse_model("mixtral").save_pretrained(tmp_path / "base")
    merge_checkpoint(tmp_path / "base", adapter, tmp_path / "out", plan)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), saved)


def test_experts_that_start_anew_keep_the_plans_rank(tmp_path):
    before = save_without_experts(tmp_path, quant="none")
    plan = lorapass.Plan(rank_pattern={r"experts\..*": 4}, **EXACT)
    model = lorapass.transform(sparse_model("mixtral"), plan)
    lorapass.load_adapter(model, tmp_path)
    assert_same_logits(model, before)


def test_one_stack_is_not_taken_for_another_of_its_shape(tmp_path):
    def adapted(target):
        plain = sparse_model("mixtral", hidden_size=48, intermediate_size=48)
        return lorapass.transform(plain, lorapass.Plan(targets=[target]))

    lorapass.save_adapter(adapted("down_proj"), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    other = {"target_parameters": ["gate_up_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | other))
    with pytest.raises(lorapass.LorapassError, match=r"adapter of .*down_proj is absent"):
        lorapass.load_adapter(adapted("down_proj"), tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"target_parameters": "w"}))
    with pytest.raises(lorapass.LorapassError, match="target_parameters='w' is invalid"):
        lorapass.load_adapter(adapted("down_proj"), tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe", "gpt-oss"])
def test_loading_and_merging(family, tmp_path):
    sparse_model(family).save_pretrained(tmp_path / "base")
    keys = safetensors.torch.load_file(tmp_path / "base" / "model.safetensors")
    assert any(".experts.5." in key for key in keys) == (family != "gpt-oss")
    model, reference = sparse_pair(family)
    lorapass.save_adapter(model, tmp_path / "adapter")

    plan = lorapass.Plan.from_peft(tmp_path / "adapter", precision="fp32")
    loaded = lorapass.load(tmp_path / "base", plan)
    lorapass.load_adapter(loaded, tmp_path / "adapter")
    assert_same_logits(loaded, reference.model)
    assert_same_logits(copy.deepcopy(loaded), reference.model)
    assert_same_logits(lorapass.merge(loaded), reference.model)
    merge_checkpoint(tmp_path / "base", tmp_path / "adapter", tmp_path / "out", plan)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_logits(merged, reference.model)


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        (["gate_proj", "up_proj", "down_proj"], {"gate_up_proj", "down_proj"}),
        (r".*\.(gate|up)_proj", {"gate_up_proj"}),
        (["q_proj"], {"q_proj"}),
    ],
)
def test_targets_may_name_the_halves_of_a_fused_stack(targets, adapted):
    model = lorapass.transform(sparse_model("qwen3-moe"), lorapass.Plan(targets=targets))
    sites = compiled_of(model).decisions.sites
    assert {site.name.rpartition(".")[2] for site in sites if site.rank} == adapted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["up_proj"]}, "'up_proj' matches no linear.*gate_up_proj"),
        ({"target_parameters": ["experts.down_prj"]}, "matches no weight.*experts.down_proj"),
        ({"targets": []}, "at least one name"),
    ],
)
def test_wrong_targets_are_refused(settings, message):
    with pytest.raises(lorapass.LorapassError, match=message):
        lorapass.transform(sparse_model("qwen3-moe"), lorapass.Plan(**settings))


def save_without_experts(folder, **settings):
    """With adapters for routers and none for experts, and a config as PEFT's users write it."""
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate"]
    plan = lorapass.Plan(targets=targets, keep_experts=True, precision="fp32", **settings)
    model = lorapass.transform(sparse_model("mixtral"), plan)
    randomize_adapter(model)
    lorapass.save_adapter(model, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    config = {**config, "target_modules": targets, "target_parameters": None}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def test_an_adapter_of_kept_experts_meets_its_own_base(tmp_path):
    before = save_without_experts(tmp_path / "adapter")
    plan = lorapass.Plan.from_peft(tmp_path / "adapter", precision="fp32")
    model = lorapass.transform(sparse_model("mixtral"), plan)
    lorapass.load_adapter(model, tmp_path / "adapter")
    assert_same_logits(model, before)
    sparse_model("mixtral").save_pretrained(tmp_path / "base")
    merge_checkpoint(tmp_path / "base", tmp_path / "adapter", tmp_path / "out", lorapass.Plan())
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), before)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_without_experts_loads_under_the_default_plan(dora, tmp_path, notices):
    before = save_without_experts(tmp_path, quant="none", dora=dora)
    model = lorapass.transform(sparse_model("mixtral"), lorapass.Plan(dora=dora, **EXACT))
    randomize_adapter(model)
    lorapass.load_adapter(model, tmp_path)
    assert_same_logits(model, before)
    assert any("adapts no expert" in text for text in notices()) != dora
    assert any("covers routers" in text for text in notices())
    assert lorapass.adapter_state(model).keys() >= lorapass.adapter_state(before).keys()
