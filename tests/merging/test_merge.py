"""Merged models and checkpoints, loaded by transformers."""

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import lorapass
from lorapass import Plan
from lorapass.cli import main
from tests.support.checkpoints import save_checkpoint, tiny_tokenizer
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import randomize_adapter


@pytest.fixture(autouse=True)
def without_tracing():
    with torch.compiler.set_stance("force_eager"):
        yield


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def merged_by_command(folder, *flags):
    paths = ("--model", folder / "base", "--adapter", folder / "adapter", "--out", folder / "out")
    result = command("merge", *paths, *flags)
    assert result.exit_code == 0, result.output
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "out", output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_same_logits(first, second, ids=None):
    ids = ragged_batch()["input_ids"] if ids is None else ids
    torch.testing.assert_close(
        *(m.eval()(ids).logits for m in (first, second)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "settings", "is_tied"),
    [
        ("llama", {}, True),
        ("gpt2", {"quant": "fp4", "block_size": 32, "dora": True}, True),
        ("llama", {"targets": ["q_proj", "lm_head"]}, False),
    ],
)
def test_the_merged_model_computes_what_was_trained(
    family, settings, is_tied, tmp_path, monkeypatch
):
    monkeypatch.setattr("lorapass.export.safetensors_shards.SHARD_BYTES", 70_000)
    model = lorapass.load(
        save_checkpoint(tmp_path / "base", family), Plan(precision="fp32", **settings)
    )
    randomize_adapter(model)
    lorapass.save_adapter(model, tmp_path / "adapter")
    in_memory = lorapass.merge(model)
    assert not any("lora" in name for name in (*in_memory.state_dict(), *vars(in_memory)))
    in_memory.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for merged in (in_memory, saved, merged_by_command(tmp_path, "--no-original")):
        assert_same_logits(merged, model)
        assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == is_tied
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_the_default_merges_into_the_original_weights(tmp_path):
    model = lorapass.load(save_checkpoint(tmp_path / "base"))
    randomize_adapter(model)
    lorapass.save_adapter(model, tmp_path / "adapter")
    unquantized = lorapass.load(tmp_path / "base", Plan(quant="none", precision="fp32"))
    lorapass.load_adapter(unquantized, tmp_path / "adapter")
    assert_same_logits(merged_by_command(tmp_path), unquantized)


def test_added_tokens(tmp_path):
    tokenizer = tiny_tokenizer()
    save_checkpoint(tmp_path / "base", tokenizer=tokenizer)
    tokenizer.add_tokens(["<new>", "<newer>"])
    plan = Plan(precision="fp32", train_modules=["embed_tokens", "lm_head"])
    model = lorapass.load(tmp_path / "base", plan, vocab_size=len(tokenizer))
    table = model.model.embed_tokens.weight
    torch.testing.assert_close(table[-1], table[:-2].mean(0))
    randomize_adapter(model)
    lorapass.save_adapter(model, tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    merged = merged_by_command(tmp_path, "--no-original")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        "<newer> is", return_tensors="pt"
    )
    assert ids.input_ids[0, 0] == len(tokenizer) - 1
    assert_same_logits(merged, model, ids.input_ids)
    paths = ("--model", tmp_path / "base", "--adapter", tmp_path / "adapter")
    assert command("generate", *paths, "--max-new-tokens", 2, "<new>").exit_code == 0


def resized(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_checkpoint(folder / "base"))
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    return model, torch.tensor([[5, model.config.vocab_size - 1, 7]])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "c_attn"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"none": 2}},
    ],
    ids=["trained", "frozen", "adapted"],
)
def test_added_tokens_in_pefts_adapters(options, tmp_path):
    base, ids = resized(tmp_path)
    theirs = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(merged_by_command(tmp_path), theirs, ids)
    plan = Plan.from_peft(tmp_path / "adapter", quant="none", precision="fp32")
    ours = lorapass.load(tmp_path / "base", plan, vocab_size=base.config.vocab_size)
    lorapass.load_adapter(ours, tmp_path / "adapter")
    assert_same_logits(ours, theirs, ids)


def test_added_rows_of_a_frozen_embedding_are_saved(tmp_path):
    base, ids = resized(tmp_path)
    model = lorapass.transform(base, Plan(precision="fp32", quant="int8"))
    lorapass.save_adapter(model, tmp_path / "adapter")
    assert Plan.from_peft(tmp_path / "adapter").quant == "int8"
    assert_same_logits(merged_by_command(tmp_path, "--no-original"), model, ids)


@pytest.mark.parametrize(
    ("layers", "message"), [(1, "absent in the file and [16, 48]"), (3, "and absent in the model")]
)
def test_an_adapter_for_another_depth_is_refused(layers, message, tmp_path):
    other = lorapass.transform(tiny_model("llama", num_hidden_layers=layers))
    lorapass.save_adapter(other, tmp_path / "adapter")
    paths = ("--model", save_checkpoint(tmp_path / "base"), "--adapter", tmp_path / "adapter")
    result = command("generate", *paths, "Hello")
    assert (result.exit_code, message in result.output) == (2, True)


def test_refusals_leave_nothing_behind(tmp_path):
    save_checkpoint(tmp_path / "base")
    lorapass.save_adapter(lorapass.transform(tiny_model("llama", head_dim=8)), tmp_path / "adapter")
    paths = ("--model", tmp_path / "base", "--adapter", tmp_path / "adapter", "--out")
    for out, message in (("out", "is [48, 16] in the file and [72, 16]"), ("base", "not empty")):
        result = command("merge", *paths, tmp_path / out)
        assert (result.exit_code, message in result.output) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
