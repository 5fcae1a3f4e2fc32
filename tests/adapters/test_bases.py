"""An adapter meets the base that it was trained on, and a model the tensors that fit it."""

import pytest
import torch
import transformers
from torch import nn

import lorapass
from lorapass import LorapassError, Plan
from tests.adapters.subjects import (
    EXACT,
    adapted,
    assert_same,
    llama,
    merged,
    run_merge,
    tensors_in,
)
from tests.pretrained.checkpoints import edit_config, edit_tensors


@pytest.fixture
def trained(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    lorapass.save_adapter(model, tmp_path / "adapter")
    return model


def test_another_base_is_refused_unless_one_insists(trained, tmp_path):
    lorapass.merge(trained).save_pretrained(tmp_path / "tuned")
    other = lorapass.load(tmp_path / "tuned", Plan(**EXACT))
    before = lorapass.adapter_state(other)
    with pytest.raises(LorapassError, match=r"another base.*allow_other_base"):
        lorapass.load_adapter(other, tmp_path / "adapter")
    torch.testing.assert_close(lorapass.adapter_state(other), before, atol=0, rtol=0)
    refusal = run_merge(tmp_path, base="tuned")
    assert (refusal.exit_code, "--allow-other-base" in refusal.output) == (2, True)
    lorapass.load_adapter(other, tmp_path / "adapter", allow_other_base=True)
    assert_same(merged(tmp_path, "--allow-other-base", base="tuned"), other)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_base_in_another_dtype_is_taken(dtype, trained, tmp_path):
    model = lorapass.transform(llama().to(dtype), Plan(rank=2))
    lorapass.load_adapter(model, tmp_path / "adapter")
    torch.testing.assert_close(*map(lorapass.adapter_state, (model, trained)))


def test_codes_from_another_dtype_are_the_same_base_and_others_are_not(tmp_path):
    def in_4bit(plain, dtype):
        plain.save_pretrained(tmp_path / "base")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loaded = plain.from_pretrained(tmp_path / "base", dtype=dtype, quantization_config=config)
        return adapted(loaded, quant="nf4")

    plain = llama(hidden_size=192, intermediate_size=64, num_hidden_layers=3)
    lorapass.save_adapter(in_4bit(plain, torch.float16), tmp_path / "adapter")
    lorapass.load_adapter(in_4bit(plain, torch.bfloat16), tmp_path / "adapter")
    plain.model.layers[0].mlp.up_proj.weight.data.neg_()
    with pytest.raises(LorapassError, match=r"another base.*up_proj"):
        lorapass.load_adapter(in_4bit(plain, torch.float16), tmp_path / "adapter")


def test_the_adapters_record_wins_over_a_plan_file(trained, tmp_path):
    (tmp_path / "adapter" / "plan.toml").write_text('quant = "fp4"\n')
    assert_same(merged(tmp_path, "--no-original"), trained)


def test_codes_of_another_format_are_refused(tmp_path):
    nf4, fp4 = (adapted(llama(), quant=quant) for quant in ("nf4", "fp4"))
    before = {key: value.clone() for key, value in fp4.state_dict().items()}
    for wrap in (lambda model: model, nn.Sequential):
        with pytest.raises(LorapassError, match=r"codes for quant=nf4.* has quant=fp4"):
            wrap(fp4).load_state_dict(wrap(nf4).state_dict())
    with pytest.raises(LorapassError, match=r"plain values for .*q_proj"):
        fp4.load_state_dict(llama().state_dict(), strict=False)
    lorapass.save_adapter(nf4, tmp_path)
    with pytest.raises(LorapassError, match="codes were nf4"):
        lorapass.load_adapter(fp4, tmp_path)
    torch.testing.assert_close(fp4.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_a_model_that_got_its_base_from_a_state_dict_takes_the_adapter(quant, tmp_path):
    model, empty = adapted(llama(), quant=quant), adapted(llama(initializer_range=1.0), quant=quant)
    lorapass.save_adapter(model, tmp_path)
    empty.load_state_dict(model.state_dict())
    lorapass.load_adapter(empty, tmp_path)
    assert_same(empty, model)


@pytest.mark.parametrize(
    ("stored", "stated", "stray"),
    [
        ({"num_hidden_layers": 2}, {"num_hidden_layers": 1}, "model.layers.1."),
        ({"attention_bias": True}, {"attention_bias": False}, "k_proj.bias"),
        ({}, {}, "model.layers.0.self_attn.q_norm.weight"),
        ({}, {}, "model.layers.0.mlp.up_proj.weight_scale"),
        ({}, {}, "extra.weight"),
    ],
)
def test_a_tensor_with_no_place_is_refused(stored, stated, stray, tmp_path):
    llama(**stored).save_pretrained(tmp_path)
    edit_config(tmp_path, **stated)
    edit_tensors(tmp_path, lambda tensors: tensors | ({} if stored else {stray: torch.ones(12)}))
    with pytest.raises(LorapassError, match=f"holds '[^']*{stray}.* has no place"):
        lorapass.load(tmp_path)


def test_tensors_that_no_forward_pass_needs_are_taken_and_merged(trained, tmp_path):
    others = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
        "model.layers.0.self_attn.masked_bias": torch.tensor(-1e4),
        "score.weight": torch.ones(2, 48),
        "mtp.fc.weight": torch.ones(48, 48),
    }
    edit_tensors(tmp_path / "base", lambda tensors: tensors | others)
    assert run_merge(tmp_path).exit_code == 0
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "base").keys()


def test_the_heads_of_another_class_are_no_strays(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    assert type(lorapass.load(tmp_path)) is transformers.BertForMaskedLM


def test_files_in_a_dtype_that_we_cannot_run_are_refused_although_the_config_names_none(tmp_path):
    llama().double().save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    with pytest.raises(LorapassError, match="float64"):
        lorapass.load(tmp_path)
