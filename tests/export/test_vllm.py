"""The adapter for vLLM, read by the rules of vLLM's loader, changes each weight as PEFT does."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.export.exporting import export, refusal, run_export, tuned
from tests.support.checkpoints import tiny_tokenizer
from tests.support.models import ragged_batch, tiny_model


def exported(folder, family, **settings):
    run = tuned(folder, tiny_model(family), with_file=False, **settings)
    return run, export(run.adapter, format="vllm")


def updates_of(out):
    """`B A alpha / r` of each module. Not every version of vLLM reads the other settings."""
    config = json.loads((out / "adapter_config.json").read_text())
    tensors = safetensors.torch.load_file(out / "adapter_model.safetensors")
    updates = {}
    for key, a in tensors.items():
        if key.endswith(".lora_A.weight"):
            assert len(a) == config["r"]
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            b = tensors[key.replace("lora_A", "lora_B")]
            updates[name] = b @ a * config["lora_alpha"] / config["r"]
    assert len(tensors) == 2 * len(updates)
    return updates


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
        ("mixtral", {}),
        pytest.param("qwen2-moe", {}, marks=pytest.mark.slow),
        ("qwen3-moe", {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_each_update_has_the_name_and_shape_of_a_published_weight(family, settings, tmp_path):
    run, out = exported(tmp_path, family, **settings)
    run.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, merged = (
        safetensors.torch.load_file(each / "model.safetensors")
        for each in (run.base, tmp_path / "merged")
    )
    updates = updates_of(out)
    assert updates.keys() <= base.keys()
    assert {name for name in base if ".experts." in name} <= updates.keys()
    for name, weight in base.items():
        torch.testing.assert_close(weight + updates.get(name, 0), merged[name])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "target_parameters": None}),
        ("gpt-oss", {}),
        ("gpt-oss", {"target_parameters": ["experts.gate_up_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_reads_dense_and_stacked_exports_as_the_original(family, settings, tmp_path):
    run, out = exported(tmp_path, family, **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(run.base)
    again, batch = peft.PeftModel.from_pretrained(base, out), ragged_batch()
    torch.testing.assert_close(again(**batch).logits, run.model(**batch).logits, atol=1e-4, rtol=0)
    keys = safetensors.torch.load_file(out / "adapter_model.safetensors")
    stacks = {key.partition(".mlp.")[2] for key in keys if ".experts" in key and "lora_A" in key}
    both = {"experts.lora_A.weight", "experts.base_layer.lora_A.weight"}
    assert stacks == (both if family == "gpt-oss" else set())


def test_the_command_has_the_flags_that_the_adapter_needs(tmp_path):
    model = tiny_model("qwen2")
    run = tuned(tmp_path, model, with_file=False, r=20, target_modules=["q_proj", "lm_head"])
    told = run_export(run.adapter, tmp_path / "out", format="vllm").stderr
    assert "--max-lora-rank 32 --enable-lora-embedding-modules" in told
    assert updates_of(tmp_path / "out").keys() > {"lm_head.weight"}


def test_a_checkpoint_gets_the_chat_format_that_its_run_has_used(tmp_path):
    run = tuned(tmp_path, tiny_model("llama"), tiny_tokenizer(None), with_file=False)
    checkpoint = shutil.copytree(run.adapter, tmp_path / "run/checkpoints/step-00000001")
    (tmp_path / "run/training.json").write_text("{}")
    assert "--chat-template" in run_export(checkpoint, tmp_path / "out", format="vllm").stderr
    assert "Assistant:" in (tmp_path / "out/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("qwen2", {"modules_to_save": ["lm_head"]}, "lm_head.weight whole"),
        ("granite-moe", {}, "experts"),
    ],
)
def test_what_vllm_cannot_apply_is_refused(family, settings, cause, tmp_path):
    run = tuned(tmp_path, tiny_model(family), with_file=False, **settings)
    message = refusal(run.adapter, format="vllm")
    assert cause in message and "lorapass merge" in message
