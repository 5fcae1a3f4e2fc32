"""What `lorapass merge` writes is its base's folder, with the training in it."""

import json
import os
import shutil

import pytest
import torch
import transformers

import lorapass
from lorapass import Plan
from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Conversation
from lorapass.execution.compiled_model import compiled_of
from tests.adapters.subjects import (
    EXACT,
    IDS,
    assert_same,
    llama,
    merged,
    outputs,
    read_json,
    run_merge,
    tensors_in,
)
from tests.execution.test_torch_compile import in_4bit
from tests.pretrained.checkpoints import edit_tensors
from tests.support.checkpoints import BOS, END, save_checkpoint, tiny_tokenizer
from tests.support.models import VOCABULARY, tiny_model
from tests.support.reference import randomize_adapter

UP = "model.layers.0.mlp.up_proj.weight"


def train(folder, **settings):
    model = lorapass.load(folder / "base", Plan(**EXACT | settings))
    randomize_adapter(model)
    lorapass.save_adapter(model, folder / "adapter")
    return model


def test_names_side_files_and_modes_are_kept(tmp_path):
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(base := tmp_path / "base")
    kept = {"LICENSE", "preprocessor_config.json", "modules.json", "1_Pooling/config.json"}
    for name in kept | {"pytorch_model.bin", "onnx/config.json", "data/rows.json"}:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text('[{"path": "1_Pooling"}]' if name == "modules.json" else "{}")
    model, previous = train(tmp_path), os.umask(0o027)
    try:
        assert_same(merged(tmp_path), model)
    finally:
        os.umask(previous)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    own = {"config.json", "generation_config.json", "model.safetensors"}
    assert {str(path.relative_to(tmp_path / "out")) for path in files} == kept | own
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert tensors_in(tmp_path / "out").keys() == tensors_in(base).keys()
    assert read_json(tmp_path / "out/config.json") == read_json(base / "config.json")


@pytest.mark.parametrize(
    ("key", "value", "flags", "message"),
    [
        (UP, torch.nan, ["--no-original"], "NaN"),
        ("model.norm.weight", torch.inf, [], "NaN or infinity"),
        (UP, 1e6, ["--dtype", "fp16"], "overflows"),
    ],
)
def test_nan_and_overflow_are_refused(key, value, flags, message, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    train(tmp_path, quant="nf4")
    place = torch.tensor(1)
    edit_tensors(tmp_path / "base", lambda t: t | {key: t[key].put(place, torch.tensor(value))})
    result = run_merge(tmp_path, *flags)
    assert (result.exit_code, key in result.output, message in result.output) == (2, True, True)
    assert not (tmp_path / "out").exists()


def test_it_stops_at_the_token_that_ends_a_turn(tmp_path):
    tokenizer = tiny_tokenizer(eos_token=BOS)
    ends = tokenizer.convert_tokens_to_ids([BOS, END])
    save_checkpoint(
        tmp_path / "base", "llama", tokenizer, eos_token_id=ends[0], num_hidden_layers=1
    )
    train(tmp_path)
    assert merged(tmp_path).generation_config.eos_token_id == ends


def test_the_bases_special_tokens_do_not_overrule_the_adapters(tmp_path):
    save_checkpoint(tmp_path / "base", "llama", tiny_tokenizer(eos_token=BOS), num_hidden_layers=1)
    (tmp_path / "base/special_tokens_map.json").write_text(json.dumps({"eos_token": BOS}))
    train(tmp_path)
    tiny_tokenizer(eos_token=END).save_pretrained(tmp_path / "adapter")
    merged(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == END


@pytest.mark.parametrize(("name", "end"), [("step-00000001", END), ("another-run", BOS)])
def test_a_checkpoint_has_the_tokenizer_of_its_run_alone(name, end, tmp_path):
    save_checkpoint(tmp_path / "base", "llama", tiny_tokenizer(eos_token=BOS), num_hidden_layers=1)
    train(tmp_path)
    shutil.copytree(tmp_path / "adapter", tmp_path / "run/checkpoints" / name)
    tiny_tokenizer(eos_token=END).save_pretrained(tmp_path / "run")
    merged(tmp_path, adapter=f"run/checkpoints/{name}")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == end


@pytest.mark.parametrize("adapter", ["adapter", "adapter/checkpoints/step-00000001"])
def test_the_chat_format_of_a_run_is_saved_with_the_tokenizer(adapter, tmp_path):
    tokenizer = tiny_tokenizer(chat_template=None, adds_bos=True)
    save_checkpoint(tmp_path / "base", tokenizer=tokenizer, num_hidden_layers=1)
    train(tmp_path)
    shutil.copytree(tmp_path / "adapter", tmp_path / "adapter/checkpoints/step-00000001")
    (tmp_path / "adapter/training.json").write_text("{}")
    merged(tmp_path, adapter=adapter)
    question = [{"role": "user", "content": "Hello"}]
    asked = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        question, add_generation_prompt=True, tokenize=False
    )
    assert asked == tokenizer.decode(ChatFormat(tokenizer).prompt(Conversation(question)))


@pytest.mark.parametrize("way", ["4-bit base", "--no-original", "in memory"])
def test_a_merge_into_dequantized_weights_is_not_rounded_back(way, tmp_path):
    if way == "4-bit base":
        in_4bit(tmp_path / "plain", "llama").save_pretrained(tmp_path / "base")
    else:
        llama().save_pretrained(tmp_path / "base")
    model = lorapass.load(tmp_path / "base", Plan(precision="fp32", alpha=1))
    untuned = outputs(model)
    randomize_adapter(model)
    lorapass.save_adapter(model, tmp_path / "adapter")
    flags = [way] if way.startswith("--") else []
    plain = lorapass.merge(model) if way == "in memory" else merged(tmp_path, *flags)
    assert_same(plain, model)
    again = lorapass.transform(plain, Plan(precision="fp32"))
    assert compiled_of(again).decisions.plan.quant == "int8"
    tuning, kept = ((outputs(each) - untuned).flatten() for each in (model, again))
    assert kept @ tuning > 0.8 * tuning @ tuning


def test_untying_the_head_changes_no_other_setting(tmp_path):
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    settings = read_json(tmp_path / "base/config.json")
    settings.pop("scale_decoder_outputs", None)  # As published checkpoints have it.
    (tmp_path / "base/config.json").write_text(json.dumps(settings))
    models = train(tmp_path, targets=["q", "lm_head"]), merged(tmp_path)
    logits = (model.eval()(input_ids=IDS, labels=IDS).logits for model in models)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
