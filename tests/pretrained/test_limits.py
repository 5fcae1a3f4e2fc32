"""Configs that are senseless or absurd are refused before they are built."""

import json

import pytest
import transformers

from lorapass.errors import ModelError
from lorapass.pretrained import limits, open_pretrained

SMALL_NEO = {"num_layers": 2, "attention_types": [[["global"], 2]]}


def write_config(folder, model_type, settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"num_hidden_layers": 513}, "num_hidden_layers is 513, above the limit of 512"),
        ("qwen3", {"num_hidden_layers": 10**100}, "limit of 512 layers"),
        ("gpt2", {"n_layer": 10**9}, "n_layer is 1000000000, above"),
        ("t5", {"num_decoder_layers": 10**9}, "limit of 512 layers"),
        ("swin", {"depths": [2, 10**9]}, r"depths\[1\] is 1000000000, above"),
        ("gemma3", {"text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers"),
        ("mixtral", {"num_local_experts": 10**9}, "limit of 65,536 experts"),
        ("llama", {"vocab_size": 10**12}, "vocab_size is 1000000000000, above"),
        ("llama", {"hidden_size": 2**20}, "limit of 262,144 features"),
        ("llama", {"num_attention_heads": 2**20}, "limit of 4,096 heads"),
        ("bert", {"num_labels": 10**9}, "limit of 1,048,576 labels"),
        ("gpt2", {"n_positions": float("inf")}, "n_positions is inf, above"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ("llama", {"num_hidden_layers": 0}, "is 0, but must be a whole number from 1"),
        ("gpt2", {"n_layer": -2}, "n_layer is -2, but"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0, but"),
        ("llama", {"num_hidden_layers": 2.5}, "is 2.5, but"),
        ("llama", {"num_hidden_layers": True}, "is True, but"),
        ("llama", {"vocab_size": "9" * 10**5}, r"vocab_size is '9{1,30}\.\.\.9{1,30}', but"),
        ("llama", {"vocab_size": None}, "vocab_size"),
        ("llama", {"hidden_size": [64]}, "hidden_size"),
        ("gemma3", {"text_config": {"vocab_size": 0}}, "text_config.vocab_size is 0, but"),
        ("gemma3", {"text_config": 7}, "text_config"),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 3}, "does not divide the 8"),
        ("mixtral", {"num_local_experts": 0, "num_experts_per_tok": 2}, "num_local_experts is 0"),
        ("llama", {"extra": json.loads("[" * 40 + "]" * 40)}, "extra is nested deeper than"),
        ("llama", {"padding": " " * limits.MAX_FILE_BYTES}, "above the limit of 16 MiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_file_is_refused_before_a_config_is_made(tmp_path, model_type, settings, message):
    with pytest.raises(ModelError, match=message):
        open_pretrained(write_config(tmp_path, model_type, settings))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mixtral", {"num_local_experts": 2**16}, "parameters, above the limit"),
        ("gpt_neo", {**SMALL_NEO, "max_position_embeddings": 10**6}, "attention.bias, take"),
        ("llama", {"num_hidden_layers": 512}, "more modules than the limit of 1,000"),
    ],
)
def test_sizes_that_multiply_are_refused(tmp_path, monkeypatch, model_type, settings, message):
    monkeypatch.setattr(limits, "MAX_MODULES", 1000)
    with pytest.raises(ModelError, match=f"too large: .*{message}"):
        open_pretrained(write_config(tmp_path, model_type, settings)).skeleton()


def test_labels_may_have_any_name(tmp_path):
    labels = {"id2label": {"900": "depth"}, "label2id": {"depth": 900}}
    assert open_pretrained(write_config(tmp_path, "vit", labels)).config.id2label[900] == "depth"


@pytest.mark.slow
def test_the_default_config_of_every_model_type_passes():
    checked = 0
    for model_type, config_class in transformers.CONFIG_MAPPING.items():
        try:
            settings = config_class().to_dict()
        except Exception:  # Some have no defaults, or need another library.
            continue
        limits.check_settings(settings, config_class, model_type)
        checked += 1
    assert checked > 300
