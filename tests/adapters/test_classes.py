"""An adapter's keys and targets are those that PEFT applies to the checkpoint's own class."""

import json

import peft
import pytest
import safetensors.torch
import transformers
from click.testing import CliRunner

import lorapass
from lorapass import Plan
from lorapass.cli import main
from lorapass.execution.compiled_model import compiled_of
from tests.adapters.subjects import (
    EXACT,
    IDS,
    Pooled,
    adapted,
    assert_same,
    merged,
    read_json,
    run_merge,
    save_distilbert,
    save_multimodal,
    tensors_in,
)
from tests.families.measuring import tiny_model_of
from tests.support.checkpoints import save_checkpoint
from tests.support.reference import randomize_adapter

Whole = transformers.Qwen3_5ForConditionalGeneration


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "targets": r"model\.layers\.0\..*(q_proj|up_proj)",
            "alpha_pattern": {r"model\.layers\.0\.mlp\..*": 5},
            "train_modules": ["norm", "lm_head"],
        },
    ],
)
def test_the_text_part_of_a_multimodal_model(settings, tmp_path):
    base, folder = save_multimodal(tmp_path / "base"), tmp_path / "adapter"
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(base), **settings)
    model.save_pretrained(folder)
    assert all("language_model" in key or "lm_head" in key for key in tensors_in(folder))
    for theirs in (peft.AutoPeftModel.from_pretrained(folder), merged(tmp_path)):
        assert type(getattr(theirs, "get_base_model", lambda theirs=theirs: theirs)()) is Whole
        assert_same(theirs, model)
    with pytest.raises(ValueError, match=r"not found in the base|No modules were targeted"):
        peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base), folder
        )
    plan = Plan.from_peft(folder, precision="fp32")
    loaded = [lorapass.load(base, plan)]
    loaded += [] if settings else [lorapass.transform(Whole.from_pretrained(base), plan)]
    for ours in loaded:
        lorapass.load_adapter(ours, folder)
        assert_same(ours, model)


def test_keys_of_the_text_part_alone_still_load_and_merge(tmp_path):
    base, folder = save_multimodal(tmp_path / "base"), tmp_path / "adapter"
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    theirs.save_pretrained(folder)
    ours = lorapass.load(base, Plan.from_peft(folder, quant="none", precision="fp32"))
    lorapass.load_adapter(ours, folder)
    assert_same(ours, theirs)
    assert_same(merged(tmp_path), theirs)


def test_pefts_adapter_of_a_vision_tower_merges(tmp_path):
    base = save_multimodal(tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=["v_proj", "qkv"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    theirs = peft.get_peft_model(Whole.from_pretrained(base), config)
    theirs.save_pretrained(tmp_path / "adapter")
    expected = theirs.merge_and_unload().state_dict()
    assert all(t.allclose(expected[k], atol=1e-6) for k, t in merged(tmp_path).state_dict().items())


def test_pefts_classifier_merges(tmp_path):
    base = save_distilbert(tmp_path / "base")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["q_lin"], modules_to_save=["pre_classifier"],
        init_lora_weights=False,
    )  # fmt: skip
    theirs = peft.get_peft_model(plain, config)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same(merged(tmp_path), theirs)


def forget_the_class(folder):
    """As in an adapter that release 0.1.0 wrote."""
    safetensors.torch.save_file(tensors_in(folder), folder / "adapter_model.safetensors")
    config = read_json(folder / "adapter_config.json")
    del config["auto_mapping"]
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_heads_tensors_tell_its_class(task, tmp_path):
    base = save_checkpoint(tmp_path / "base", num_hidden_layers=1)
    plain = getattr(transformers, f"AutoModelFor{task}").from_pretrained(base, num_labels=3)
    model = adapted(plain, train_modules=["score"])
    model.save_pretrained(tmp_path / "adapter")
    forget_the_class(tmp_path / "adapter")
    assert_same(merged(tmp_path), model, IDS[:1])


def test_a_head_that_fits_two_tasks_needs_its_task_type(tmp_path):
    base = save_distilbert(tmp_path / "base")
    plain = transformers.AutoModelForTokenClassification.from_pretrained(base)
    adapted(plain, train_modules=["classifier"]).save_pretrained(tmp_path / "adapter")
    forget_the_class(tmp_path / "adapter")
    result = run_merge(tmp_path)
    assert (result.exit_code, "task_type to SEQ_CLS or TOKEN_CLS" in result.output) == (2, True)


def test_a_classifiers_adapter_does_not_generate(tmp_path):
    base = save_checkpoint(tmp_path / "base", num_hidden_layers=1)
    adapted(transformers.AutoModelForSequenceClassification.from_pretrained(base)).save_pretrained(
        tmp_path
    )
    result = CliRunner().invoke(
        main, ["generate", "--model", str(base), "--adapter", str(tmp_path), "Hi"]
    )
    assert (result.exit_code, "ForSequenceClassification, which" in result.output) == (2, True)


def test_a_wrapper_without_weights_leaves_no_trace_in_the_keys(tmp_path):
    base, folder = save_distilbert(tmp_path / "base"), tmp_path / "adapter"
    model = adapted(Pooled(base), train_modules=["encoder.embeddings.LayerNorm"])
    lorapass.save_adapter(model, folder)
    with pytest.raises(ValueError, match=r"not found in the base|No modules were targeted"):
        peft.PeftModel.from_pretrained(Pooled(base), folder)
    theirs = Pooled(base)
    theirs.encoder = peft.AutoPeftModel.from_pretrained(folder)
    assert_same(theirs, model)
    ours = lorapass.transform(Pooled(base), Plan.from_peft(folder, precision="fp32"))
    lorapass.load_adapter(ours, folder)
    assert_same(ours, model)
    whole = merged(tmp_path)
    assert type(whole) is transformers.DistilBertForMaskedLM
    assert_same(whole.distilbert, model.encoder)


@pytest.mark.parametrize("settings", [{}, {"quant": "nf4", "dora": True}])
def test_linears_that_the_default_leaves_out_can_be_named_and_loaded(settings, tmp_path, notices):
    tiny_model_of("mamba").save_pretrained(tmp_path / "base")
    named = Plan(targets=["in_proj", "x_proj", "dt_proj", "out_proj"], **EXACT | settings)
    model, default = (
        lorapass.load(tmp_path / "base", p) for p in (named, Plan(**EXACT | settings))
    )
    adapted_by_default = {
        s.name.split(".")[-1] for s in compiled_of(default).decisions.sites if s.rank
    }
    assert adapted_by_default == {"in_proj", "x_proj"}
    assert any("all-linear leaves it out" in text for text in notices())
    randomize_adapter(model)
    lorapass.save_adapter(model, folder := tmp_path / "adapter")
    if not settings:
        assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)
    assert_same(merged(tmp_path, "--no-original"), model)
    # As the release wrote it: with LoRA tensors alone, all of them among the targets.
    safetensors.torch.save_file(lorapass.adapter_state(model), folder / "adapter_model.safetensors")
    lorapass.load_adapter(default, folder)
    assert_same(default, model)
