"""llama.cpp computes the model that was trained from a merged file, whatever the base was."""

import re

import gguf
import pytest
import safetensors.torch
import torch
import transformers

import lorapass
from lorapass.pretrained.gguf.header import read_header
from tests.export.exporting import export, refusal, tuned, with_adapter
from tests.support.checkpoints import END, TURN, tiny_tokenizer
from tests.support.llama_cpp import (
    GGUF_FAMILIES,
    llama_cpp_ids,
    needs_gguf_tables,
    needs_llama_cpp,
    quantize,
    relative_error,
    run_llama_cpp,
    tiny_gguf_model,
    write_gguf,
)
from tests.support.models import quick_and_slow, randomized
from tests.support.reference import randomize_adapter

pytestmark = [
    needs_llama_cpp,
    needs_gguf_tables,
    pytest.mark.filterwarnings("ignore:.*tie_word_embeddings"),
]
Q8_0 = ("--merged", "--dtype", "q8_0")
# llama.cpp rounds the inputs of F16 weights too.
F16_ERROR = 5e-3


def error_of(file, model):
    ids, logits = run_llama_cpp(file)
    with torch.no_grad():
        return relative_error(logits, model(ids).logits)


def saved_adapter(base, folder, scale=1.0, **settings):
    """Save a random adapter for a base as lorapass loads it, and return the two merged."""
    model = lorapass.load(base, lorapass.Plan(rank=4, rslora=True, **settings))
    randomize_adapter(model)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter *= scale
    lorapass.save_adapter(model, folder)
    return lorapass.merge(model).eval()


@pytest.mark.parametrize("family", quick_and_slow(GGUF_FAMILIES, ["llama3"]))
def test_the_file_holds_base_and_adapter(family, tmp_path):
    run = tuned(tmp_path, family, with_file=False)
    assert error_of(export(run.adapter, "--merged") / "model.gguf", run.model) < F16_ERROR


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
    ],
    ids=str,
)
def test_it_holds_what_an_adapter_file_cannot(settings, tmp_path):
    run = tuned(tmp_path, **settings)
    assert error_of(run.file, run.model) > 0.05
    assert error_of(export(run.adapter, "--merged") / "model.gguf", run.model) < F16_ERROR


def test_a_head_that_the_architecture_must_tie_is_refused(tmp_path):
    run = tuned(tmp_path, "gemma2", target_modules=["lm_head"])
    assert "lm_head.weight" in refusal(run.adapter, "--merged")


@pytest.mark.parametrize("base", quick_and_slow(["base", "base.gguf"], ["base.gguf"]))
def test_added_tokens_get_their_rows(base, tmp_path):
    model, tokenizer = tiny_gguf_model("qwen2"), tiny_tokenizer()
    model.save_pretrained(tmp_path / "base")
    write_gguf(tmp_path / "base.gguf", model, type="F32")
    tokenizer.add_tokens(["Paris."])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|new|>"]})
    model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    adapted = with_adapter(model, modules_to_save=["embed_tokens", "lm_head"])
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    file = export(tmp_path / "adapter", "--merged", "--model", tmp_path / base) / "model.gguf"
    text = f"{TURN}It is Paris.<|new|>{END}"
    assert llama_cpp_ids(file, text) == tokenizer(text).input_ids
    assert error_of(file, adapted) < F16_ERROR


def test_an_adapter_for_nf4_goes_into_the_decoded_weights(tmp_path):
    run = tuned(tmp_path)
    trained = saved_adapter(run.base, tmp_path / "run", quant="nf4")
    assert error_of(export(tmp_path / "run", "--merged") / "model.gguf", trained) < F16_ERROR
    original = export(tmp_path / "run", "--merged", "--quant", "none") / "model.gguf"
    assert error_of(original, trained) > 10 * F16_ERROR


@pytest.mark.parametrize("family", quick_and_slow(GGUF_FAMILIES, ["llama"]))
def test_both_exports_serve_an_adapter_for_a_q4_k_m_file(family, tmp_path):
    source = write_gguf(tmp_path / "f16.gguf", tiny_gguf_model(family))
    base = quantize(source, tmp_path / "base.gguf")
    trained = saved_adapter(base, tmp_path / "run", 0.5)
    merged, alone = export(tmp_path / "run", "--merged"), export(tmp_path / "run")
    assert error_of(merged / "model.gguf", trained) < F16_ERROR
    # On quantized weights llama.cpp may round its inputs to 8 bits, so decode the base.
    decoded = quantize(base, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    ids, logits = run_llama_cpp(decoded, adapter=alone / "adapter.gguf")
    with torch.no_grad():
        assert relative_error(logits, trained(ids).logits) < 1e-3
    assert error_of(decoded, trained) > 0.05


def test_in_q8_0_vectors_stay_exact(tmp_path):
    run = tuned(tmp_path, "qwen2")
    file = export(run.adapter, *Q8_0) / "model.gguf"
    types = {(len(each.shape), each.tensor_type.name) for each in gguf.GGUFReader(file).tensors}
    assert types == {(1, "F32"), (2, "Q8_0")}
    assert error_of(file, run.model) < error_of(run.file, run.model) / 10


def test_a_small_update_of_q8_0_weights_is_not_rounded_away(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", tiny_gguf_model("qwen2"), type="Q8_0")
    trained = saved_adapter(base, tmp_path / "run", 0.04)
    file = export(tmp_path / "run", *Q8_0) / "model.gguf"
    before, after = (read_header(f).tensors["blk.0.ffn_up.weight"].values() for f in (base, file))
    update = trained.model.layers[0].mlp.up_proj.weight.detach() - before
    assert update.std() < before.abs().max() / 127 / 8
    assert relative_error(after - before, update) < 0.25


def test_the_file_begins_and_ends_a_chat_as_training_did(tmp_path):
    tokenizer = tiny_tokenizer(adds_bos=True, eos_token="<s>")
    run = tuned(tmp_path, "llama", tokenizer)
    stated = read_header(export(run.adapter, "--merged") / "model.gguf").metadata
    assert stated["tokenizer.chat_template"] == tokenizer.chat_template
    assert stated["tokenizer.ggml.eot_token_id"] == tokenizer.convert_tokens_to_ids(END)
    assert stated["tokenizer.ggml.add_bos_token"] is False  # The template writes none.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "family", "vision"),
    [
        ("gemma3", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
        ("mistral3", "mistral", {"num_hidden_layers": 1, "num_attention_heads": 2}),
        ("qwen3_5", "qwen3.5", {"depth": 1, "num_heads": 2, "out_hidden_size": 256}),
    ],
)
def test_of_a_multimodal_model_the_language_model_is_written(model_type, family, vision, tmp_path):
    text = tiny_gguf_model(family).config.to_dict()
    vision |= {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    targets = r".*language_model.*\.(q|k|down|out)_proj"
    run = tuned(tmp_path, model, target_modules=targets, target_parameters=None)
    assert error_of(export(run.adapter, "--merged") / "model.gguf", run.model) < F16_ERROR
    ids, logits = run_llama_cpp(run.file, adapter=export(run.adapter) / "adapter.gguf")
    assert relative_error(logits, run.model(ids).logits) < 1e-3
    keys = safetensors.torch.load_file(
        export(run.adapter, format="vllm") / "adapter_model.safetensors"
    )
    published = safetensors.torch.load_file(run.base / "model.safetensors")
    names = {re.sub(r"^base_model\.model\.|\.lora_[AB]", "", key) for key in keys}
    assert names <= published.keys()
