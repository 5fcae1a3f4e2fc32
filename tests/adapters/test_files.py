"""Adapter folders, to and from the real PEFT."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch

import lorapass
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import randomize_adapter

PLAIN = {"quant": "none", "precision": "fp32", "rank": 3, "alpha": 7}


def assert_same_logits(ours, theirs):
    ids = ragged_batch((9, 9))["input_ids"]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", "all-linear"), ("gpt2", "all-linear"), ("gpt2", r".*\.0\.mlp\.c_proj")],
)
def test_peft_loads_ours(family, targets, tmp_path):
    plain = tiny_model(family)
    model = lorapass.transform(copy.deepcopy(plain), lorapass.Plan(targets=targets, **PLAIN))
    randomize_adapter(model)
    lorapass.save_adapter(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(plain, tmp_path)
    assert peft.get_peft_model_state_dict(theirs).keys() == lorapass.adapter_state(model).keys()
    assert_same_logits(model, theirs)


@pytest.fixture
def pefts(tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config)
    model.save_pretrained(tmp_path)
    return model


def ours_for_pefts(**settings):
    plan = lorapass.Plan(**{"targets": ["q_proj"], **PLAIN, **settings})
    return lorapass.transform(tiny_model("llama"), plan)


def edit_config(folder, change):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_we_load_pefts_with_the_least_of_a_config(pefts, tmp_path):
    least = ("peft_type", "r", "lora_alpha", "target_modules")
    edit_config(tmp_path, lambda config: {key: config[key] for key in least})
    model = ours_for_pefts()
    lorapass.load_adapter(model, tmp_path)
    assert_same_logits(model, pefts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 4}, r"layers.0.self_attn.q_proj.lora_A.weight is \[3, 48\] .* \[4, 48\]"),
        ({"targets": ["q_proj", "k_proj"]}, "k_proj.lora_A.weight is absent in the file"),
        ({"alpha": 8}, "lora_alpha=7"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(pefts, tmp_path, settings, message):
    model = ours_for_pefts(**settings)
    before = lorapass.adapter_state(model)
    with pytest.raises(lorapass.LorapassError, match=message):
        lorapass.load_adapter(model, tmp_path)
    torch.testing.assert_close(lorapass.adapter_state(model), before, atol=0, rtol=0)


def test_damaged_and_unknown_files_are_refused(pefts, tmp_path):
    model, weights = ours_for_pefts(), tmp_path / "adapter_model.safetensors"
    content = weights.read_bytes()
    newer = safetensors.torch.save(
        safetensors.torch.load(content), {"lorapass_format_version": "9"}
    )
    codes = safetensors.torch.save(
        {key: tensor.char() for key, tensor in safetensors.torch.load(content).items()}
    )
    cases = {content[:-9]: "cannot read", newer: "upgrade lorapass", codes: "int8 in the file"}
    for damaged, message in cases.items():
        weights.write_bytes(damaged)
        with pytest.raises(lorapass.LorapassError, match=message):
            lorapass.load_adapter(model, tmp_path)
    weights.write_bytes(content)
    edit_config(tmp_path, lambda config: {**config, "layer_replication": [[0, 1]]})
    with pytest.raises(lorapass.LorapassError, match="layer_replication"):
        lorapass.load_adapter(model, tmp_path)


def test_lora_on_an_embedding_is_refused_and_not_dropped(tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "embed_tokens"])
    peft.get_peft_model(tiny_model("llama"), config).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    with pytest.raises(lorapass.LorapassError, match=r"embed_tokens.*backend="):
        lorapass.transform(tiny_model("llama"), lorapass.Plan.from_peft(tmp_path))
    with pytest.raises(lorapass.LorapassError, match=r"embed_tokens.*backend="):
        lorapass.load_adapter(ours_for_pefts(), tmp_path)


def test_a_diverged_adapter_does_not_replace_a_saved_one(tmp_path):
    model = ours_for_pefts()
    lorapass.save_adapter(model, tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = torch.nan
    with pytest.raises(lorapass.LorapassError, match="NaN"):
        lorapass.save_adapter(model, tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
