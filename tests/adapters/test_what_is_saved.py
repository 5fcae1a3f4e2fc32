"""Whatever the base cannot restore is in the adapter, for lorapass and for PEFT."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import lorapass
from lorapass import Plan
from tests.adapters.subjects import (
    EXACT,
    IDS,
    Pooled,
    adapted,
    assert_same,
    llama,
    merged,
    save_distilbert,
    tensors_in,
)
from tests.support.models import VOCABULARY, ragged_batch, tiny_model
from tests.support.ranks import run_ranks

Classifier = transformers.AutoModelForSequenceClassification
CausalLM = transformers.AutoModelForCausalLM


def assert_restored(model, new_base, folder, inputs=IDS):
    """By lorapass, also after saving once more, and on an unquantized base by PEFT."""
    lorapass.save_adapter(model, folder / "adapter")
    for source, target in (("adapter", "again"), ("again", "once more")):
        plan = Plan.from_peft(folder / source, precision="fp32")
        loaded = lorapass.transform(new_base(), plan)
        lorapass.load_adapter(loaded, folder / source)
        assert_same(loaded, model, inputs)
        lorapass.save_adapter(loaded, folder / target)
    if plan.quant == "none":
        assert_same(peft.PeftModel.from_pretrained(new_base(), folder / "adapter"), model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_else_is_saved_of_an_untouched_base(dtype, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model = adapted(CausalLM.from_pretrained(tmp_path / "base", dtype=dtype), precision="auto")
    lorapass.save_adapter(model.half(), tmp_path / "adapter")
    assert tensors_in(tmp_path / "adapter").keys() == lorapass.adapter_state(model).keys()


@pytest.mark.parametrize(
    "settings", [{}, {"quant": "nf4", "dora": True}, {"train_modules": ["pre_classifier"]}]
)
def test_a_new_head(settings, tmp_path):
    base = save_distilbert(tmp_path / "base")
    labels = {0: "no", 1: "maybe", 2: "yes"}

    def new():
        return Classifier.from_pretrained(base, id2label=labels)

    model = adapted(new(), **settings)
    assert_restored(model, new, tmp_path)
    result = merged(tmp_path, "--no-original")
    assert_same(result, model)
    assert result.config.id2label == labels
    for auto in (
        ()
        if "quant" in settings
        else (peft.AutoPeftModel, peft.AutoPeftModelForSequenceClassification)
    ):
        assert_same(auto.from_pretrained(tmp_path / "adapter", num_labels=3), model)


def test_a_new_head_on_a_base_that_has_moved(tmp_path, caplog):
    plain = Classifier.from_pretrained(save_distilbert(tmp_path / "base"))
    base = (tmp_path / "base").rename(tmp_path / "moved")
    model = adapted(plain)
    assert "cannot be compared with" in caplog.text
    assert_restored(model, lambda: Classifier.from_pretrained(base), tmp_path)
    assert not any("embeddings" in key for key in tensors_in(tmp_path / "adapter"))


def test_a_new_head_and_an_edit_on_a_pickled_base(tmp_path):
    base = save_distilbert(tmp_path / "base")
    torch.save(tensors_in(base), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    plain = Classifier.from_pretrained(base)
    plain.distilbert.embeddings.word_embeddings.weight.data[IDS[0, 0], :8] = 0.5
    assert_restored(adapted(plain), lambda: Classifier.from_pretrained(base), tmp_path)
    assert not any("position_embeddings" in key for key in tensors_in(tmp_path / "adapter"))


def test_no_pickle_is_opened_for_a_model_that_was_not_loaded(tmp_path, monkeypatch):
    llama().config.save_pretrained(tmp_path)
    torch.save(llama().state_dict(), tmp_path / "pytorch_model.bin")
    opened = []
    monkeypatch.setattr(torch, "load", lambda path, **options: opened.append(path))
    adapted(CausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)))
    assert not opened


def test_edits_before_the_transform(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    plain = CausalLM.from_pretrained(tmp_path / "base")
    plain.model.embed_tokens.weight.data[IDS[0, 0]] = 0.5
    plain.model.layers[0].mlp.up_proj.weight.data[3] *= -2
    model = adapted(plain, quant="int8")
    assert_restored(model, lambda: CausalLM.from_pretrained(tmp_path / "base"), tmp_path)
    assert_same(merged(tmp_path, "--no-original"), model)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_rows_of_added_tokens(is_tied, tmp_path):
    llama(tie_word_embeddings=is_tied).save_pretrained(base := tmp_path / "base")

    def resized(model):
        model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        return model

    loaded = lorapass.load(base, Plan(**EXACT), vocab_size=VOCABULARY + 3)
    for model in (loaded, resized(adapted(CausalLM.from_pretrained(base)))):
        assert_restored(model, lambda: resized(CausalLM.from_pretrained(base)), tmp_path)


def train_unfrozen(model, *names):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or name.endswith(names))
    lorapass.step(model, ragged_batch())
    torch.optim.SGD([p for p in model.parameters() if p.grad is not None], 0.5).step()


def test_parameters_that_were_unfrozen_after_the_transform(tmp_path):
    model = adapted(llama(attention_bias=True))
    train_unfrozen(model, "embed_tokens.weight", "norm.weight", "v_proj.bias")
    assert_restored(model.requires_grad_(False), lambda: llama(attention_bias=True), tmp_path)


def test_a_head_that_was_replaced_after_the_transform(tmp_path):
    def new():
        model = adapted(llama(tie_word_embeddings=False))
        model.lm_head = nn.Linear(48, 7)
        return model

    model, again = new(), new()
    model.lm_head.reset_parameters()
    lorapass.save_adapter(model, tmp_path)
    lorapass.load_adapter(again, tmp_path)
    assert_same(again, model)
    assert_same(lorapass.merge(model), model)


@pytest.mark.parametrize("settings", [{}, {"train_modules": ["1"]}, {"quant": "nf4"}])
def test_a_small_network_of_ones_own_with_its_statistics(settings, tmp_path):
    def new():
        return nn.Sequential(nn.Linear(20, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 3))

    model, x = adapted(new(), **settings), 2 + torch.randn(9, 20)
    model.train()(x)
    assert_restored(model, new, tmp_path, x)


def test_a_large_network_of_ones_own_is_its_own_base(tmp_path, monkeypatch):
    monkeypatch.setattr("lorapass.bind.origin.SMALL_MODEL_BYTES", 100)
    model, other = (adapted(nn.Sequential(nn.Linear(20, 24), nn.Linear(24, 3))) for _ in range(2))
    lorapass.save_adapter(model, tmp_path)
    assert tensors_in(tmp_path).keys() == lorapass.adapter_state(model).keys()
    with pytest.raises(lorapass.LorapassError, match="another base"):
        lorapass.load_adapter(other, tmp_path)


def test_the_head_of_a_wrapper(tmp_path):
    base = save_distilbert(tmp_path / "base")
    assert_restored(adapted(Pooled(base, True)), lambda: Pooled(base, True), tmp_path)
    assert not any("embeddings" in key for key in tensors_in(tmp_path / "adapter"))


class ReadsItsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.called, self.read = nn.Linear(16, 20), nn.Linear(20, 12)
        self.bare = nn.Parameter(torch.randn(12, 7))

    def forward(self, x):
        x = self.called(self.attention(x, 2 * x, x)[0])
        return (x @ self.read.weight.T).tanh() @ self.bare


def test_adapters_on_weights_that_a_network_reads_itself_reach_peft(tmp_path):
    model = adapted(ReadsItsWeights())
    assert len(lorapass.adapter_state(model)) == 2 * 4
    assert_restored(model, ReadsItsWeights, tmp_path, torch.randn(2, 5, 16))


def check_layout(folder, layout):
    with torch.compiler.set_stance("default"):
        plain = CausalLM.from_pretrained(folder / "base")
        plain.resize_token_embeddings(plain.config.vocab_size - 1)
        plain.model.layers[1].mlp.up_proj.weight.data[3] *= -2
        model = adapted(copy.deepcopy(plain), quant="nf4", **layout)
        model.model.norm.weight.data += 1
        lorapass.save_adapter(model, folder / str(sorted(layout)))
        plain.model.layers[1].mlp.up_proj.weight.data[3] /= -2
        again = lorapass.transform(plain, Plan(**EXACT | {"quant": "nf4"} | layout))
        lorapass.load_adapter(again, folder / str(sorted(layout)))
        assert_same(lorapass.merge(again), lorapass.merge(model))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}])
def test_the_file_does_not_depend_on_the_layout(layout, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    check_layout(tmp_path, {})
    run_ranks(2, check_layout, tmp_path, layout)
    alone, divided = (tmp_path / str(sorted(each)) for each in ({}, layout))
    name = "adapter_model.safetensors"
    assert (alone / name).read_bytes() == (divided / name).read_bytes()
