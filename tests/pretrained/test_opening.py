from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from lorapass.errors import ModelError
from lorapass.pretrained import open_pretrained
from tests.pretrained.checkpoints import edit_config, opened, save
from tests.support.models import FAMILIES, ragged_batch, tiny_model

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"


@pytest.fixture
def config_folder(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", FAMILIES)
def test_a_filled_skeleton_computes_what_from_pretrained_does(tmp_path, family):
    model = tiny_model(family).bfloat16()
    model.generation_config.eos_token_id = [2, 7]
    expected = type(model).from_pretrained(save(model, tmp_path))
    skeleton, weights = opened(tmp_path)
    for name, parameter in skeleton.named_parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(weights.read(name)))
    assert torch.equal(skeleton(**ragged_batch()).logits, expected(**ragged_batch()).logits)
    assert skeleton.generation_config.eos_token_id == [2, 7]
    assert skeleton.name_or_path == skeleton.config.name_or_path == expected.name_or_path
    assert skeleton.config._attn_implementation == expected.config._attn_implementation


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-3-70b", 70.6), ("mixtral-8x7b", 46.7), ("phi-3-mini-4k", 3.8)]
)
def test_a_large_skeleton_holds_no_weights(name, billions):
    if not (CONFIGS / name).exists():
        pytest.skip("needs ../shared")
    skeleton = open_pretrained(CONFIGS / name).skeleton()
    assert round(skeleton.num_parameters() / 1e9, 1) == billions
    assert all(each.is_meta and each.dtype == torch.bfloat16 for each in skeleton.parameters())
    assert skeleton.model.rotary_emb.inv_freq.dtype == torch.float32
    assert skeleton.model.rotary_emb.inv_freq[0] == 1


def test_skeletons_share_nothing_and_leave_the_random_state(config_folder):
    pretrained, state = open_pretrained(config_folder), torch.get_rng_state()
    pretrained.skeleton().config.use_cache = False
    assert pretrained.skeleton().config.use_cache
    assert torch.equal(torch.get_rng_state(), state)


def test_generation_settings_may_be_in_the_config(config_folder):
    edit_config(config_folder, eos_token_id=9, repetition_penalty=1.5)
    settings = open_pretrained(config_folder).skeleton().generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == (9, 1.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not valid JSON"),
        ('{"eos_token_id": "</s>"}', "eos_token_id is '</s>'"),
        ('{"eos_token_id": [2, null]}', "eos_token_id is"),
    ],
)
def test_names_a_malformed_generation_config(config_folder, content, message):
    (config_folder / "generation_config.json").write_text(content)
    with pytest.raises(ModelError, match=rf"generation_config\.json.*{message}"):
        open_pretrained(config_folder).skeleton()


@pytest.mark.parametrize(
    ("model_type", "declared", "built"),
    [
        ("gpt2", None, "GPT2LMHeadModel"),
        ("gpt2", "GPT2Model", "GPT2LMHeadModel"),
        ("gpt2", "GPT2ForSequenceClassification", "GPT2ForSequenceClassification"),
        ("falcon", "RWForCausalLM", "FalconForCausalLM"),
        ("bert", "BertModel", "BertModel"),
        ("whisper", "WhisperForConditionalGeneration", "WhisperForConditionalGeneration"),
    ],
)
def test_chooses_the_class(tmp_path, model_type, declared, built):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=declared and [declared])
    assert type(open_pretrained(tmp_path).skeleton()).__name__ == built


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", "names no model_type"),
        ('\ufeff{"model_type": "llama"}', "byte-order mark"),
        ('{"model_type": "lama"}', "'lama'.*Did you mean 'llama'"),
        ('{"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}', "never runs"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "is invalid.*hidden_size"),
        ('{"model_type": "llama", "dtype": "float17"}', "is invalid.*float17"),
        ('{"model_type": "llama", "hidden_act": "unheard"}', "hidden_act is 'unheard'"),
        ('{"model_type": "llama", "intermediate_size": -5}', "-5"),
        ('{"model_type": "llama", "architectures": 5}', "architectures is 5"),
        ('{"model_type": "t5"}', "names no class"),
    ],
    ids=lambda value: value[:40],
)
def test_names_what_is_wrong_with_a_config(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content, encoding="utf-8")
    with pytest.raises(ModelError, match=message):
        open_pretrained(tmp_path).skeleton()


def test_runs_no_code_from_the_checkpoint(config_folder):
    (config_folder / "own.py").write_text("raise SystemExit('ran')")
    edit_config(
        config_folder,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation="flash_attention_2",
    )
    skeleton = open_pretrained(config_folder).skeleton()
    assert type(skeleton) is transformers.LlamaForCausalLM
    assert skeleton.config._attn_implementation == "sdpa"


def test_names_what_is_wrong_with_a_folder(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        open_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="holds an adapter"):
        open_pretrained(tmp_path)
    with pytest.raises(ModelError, match="is a file"):
        open_pretrained(tmp_path / "adapter_config.json")
    with pytest.raises(ModelError, match="name is empty"):
        open_pretrained("")


def test_loads_the_tokenizer(config_folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(config_folder)
    assert open_pretrained(config_folder).tokenizer().encode("b") == [2]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "gemma2", "bloom", "bert", "t5"])
def test_refuses_to_make_up_a_tokenizer(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="has no tokenizer"):
        open_pretrained(tmp_path).tokenizer()
