import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorapass import Plan
from lorapass.data.options import DataOptions
from lorapass.errors import DataError, RunError
from lorapass.training.checks.end_tokens import check_end_tokens_learnable
from lorapass.training.inputs import check_data, read_inputs
from lorapass.training.settings import TrainingSettings
from tests.support.checkpoints import END, SUMS, save_checkpoint, tiny_tokenizer, write_rows


@pytest.fixture
def base(tmp_path):
    return save_checkpoint(tmp_path / "base", tie_word_embeddings=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows").mkdir()
    write_rows(tmp_path / "rows" / "train.jsonl", SUMS[:6])
    return tmp_path / "rows"


def test_a_folder_with_only_training_rows_holds_nothing_out(base, folder):
    with pytest.raises(DataError, match=r"train\.jsonl, which --data trains on"):
        check_data(TrainingSettings(str(base), folder, eval_data=folder), 1)
    options = DataOptions(eval_split="train")
    asked = TrainingSettings(str(base), folder, eval_data=folder, data_options=options)
    assert read_inputs(asked).record["eval_is_training_data"]


def test_held_out_rows_are_none_of_the_training_rows(base, folder):
    write_rows(folder / "test.jsonl", SUMS[4:])
    inputs = read_inputs(TrainingSettings(str(base), folder, eval_data=folder))
    assert (len(inputs.examples), len(inputs.held_out)) == (6, len(SUMS) - 6)
    assert not inputs.record["eval_is_training_data"]


def test_the_test_list_of_the_training_file_is_held_out(base, tmp_path):
    (path := tmp_path / "both.json").write_text(json.dumps({"train": SUMS[:6], "test": SUMS[4:]}))
    inputs = read_inputs(TrainingSettings(str(base), path, eval_data=path))
    assert (len(inputs.examples), len(inputs.held_out)) == (6, len(SUMS) - 6)
    assert not inputs.record["eval_is_training_data"]


@pytest.mark.slow
def test_a_head_that_arrives_quantized_is_checked_too(base, folder):
    pytest.importorskip("bitsandbytes")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[tiny_tokenizer().eos_token_id] = 0
    model.save_pretrained(base)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[])
    transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    ).save_pretrained(base)
    assert "lm_head.weight.absmax" in load_file(base / "model.safetensors")
    with pytest.raises(RunError, match="never learn to stop"):
        check_end_tokens_learnable(read_inputs(TrainingSettings(str(base), folder)), Plan())


@pytest.mark.parametrize("cause", ["the same", "zero"])
def test_an_end_token_that_a_frozen_head_cannot_learn_is_refused(base, folder, cause):
    inputs = read_inputs(TrainingSettings(str(base), folder))
    check_end_tokens_learnable(inputs, Plan())
    tensors, end = load_file(base / "model.safetensors"), tiny_tokenizer().eos_token_id
    head = tensors["lm_head.weight"]
    head[end] = head[-1] * 1.001 if cause == "the same" else torch.zeros(())
    save_file({name: each.clone() for name, each in tensors.items()}, base / "changed")
    (base / "changed").replace(base / "model.safetensors")
    with pytest.raises(RunError, match=f"{cause}.*--train-modules lm_head") as refusal:
        check_end_tokens_learnable(inputs, Plan())
    assert END in str(refusal.value)
    check_end_tokens_learnable(inputs, Plan(train_modules=["lm_head"]))
    check_end_tokens_learnable(inputs, Plan(targets=["q_proj", "lm_head"]))
