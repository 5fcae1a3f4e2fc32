"""Saving through other libraries' code, and the TRL trainers that are refused."""

import copy
import math

import datasets
import peft
import pytest
import torch
import transformers
import trl

import lorapass
from lorapass import LorapassError, Plan
from tests.adapters.subjects import IDS, Pooled, adapted, assert_same, llama, save_distilbert
from tests.support.checkpoints import save_checkpoint, tiny_tokenizer

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True}


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_saving_into_a_bases_folder_only_adds_the_adapter(shard_size, tmp_path):
    folder = tmp_path / "checkpoint-7"
    llama().save_pretrained(folder, max_shard_size=shard_size)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    model = lorapass.load(folder)
    model.save_pretrained(folder)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **QUIET))
    with pytest.raises(LorapassError, match="holds a model's weights"):
        trainer.save_model(folder)
    after = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert after.keys() - before.keys() == {"adapter_config.json", "adapter_model.safetensors"}
    assert all(after[name] == before[name] for name in before)


def test_a_trainer_saves_and_resumes_a_module_of_ones_own(tmp_path):
    base = save_distilbert(tmp_path / "base")
    rows = [{"input_ids": ids, "labels": label} for label, ids in enumerate(IDS)]

    def run(**resuming):
        model = adapted(Pooled(base, has_head=True), dropout=0.2)
        model.encoder.embeddings.LayerNorm.requires_grad_()
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.05, **QUIET}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows
        )
        trainer.train(**resuming)
        return trainer

    unbroken = run()
    unbroken.save_model(tmp_path / "final")
    theirs = peft.PeftModel.from_pretrained(Pooled(base, has_head=True), tmp_path / "final")
    assert_same(theirs, unbroken.model)
    assert_same(run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")).model, unbroken.model)
    weights = (base / "model.safetensors").read_bytes()
    with pytest.raises(LorapassError, match="holds a model's weights"):
        unbroken.save_model(base)
    assert (base / "model.safetensors").read_bytes() == weights


def test_a_model_inside_a_wrapper_saves_its_adapter(tmp_path):
    base = save_distilbert(tmp_path / "base")
    model, again = adapted(Pooled(base)), Pooled(base)
    copy.deepcopy(model).encoder.save_pretrained(tmp_path / "inner")
    again.encoder = transformers.AutoModel.from_pretrained(tmp_path / "inner")
    assert_same(again, model)
    lorapass.merge(model).encoder.save_pretrained(tmp_path / "merged")
    again.encoder = transformers.AutoModel.from_pretrained(tmp_path / "merged")
    assert_same(again, model)
    with pytest.raises(LorapassError, match="cannot keep the transformed out"):
        adapted(Pooled(base, True), targets=["q_lin", "out"]).encoder.save_pretrained(tmp_path)


class SelfSaving(Pooled):
    """Saves each of its parts in that part's own way, as a SentenceTransformer does."""

    def save(self, folder):
        self.encoder.save_pretrained(folder)
        torch.save(self.out.state_dict(), folder / "out.pt")

    def save_pretrained(self, folder):
        self.save(folder)


@pytest.mark.parametrize("has_head", [False, True])
def test_a_wrapper_that_saves_its_parts(has_head, tmp_path):
    plain = SelfSaving(save_distilbert(tmp_path / "base"), has_head)
    model = adapted(plain, targets=["q_lin", "out"] if has_head else ["q_lin"])
    model.save_pretrained(tmp_path / "saved")
    again = Pooled(tmp_path / "saved", has_head)
    again.out.load_state_dict(torch.load(tmp_path / "saved/out.pt"))
    assert_same(again, model)


@pytest.fixture
def policy(tmp_path):
    base = save_checkpoint(tmp_path / "base", num_hidden_layers=1)
    return lorapass.load(base, Plan(rank=2, precision="fp32"))


def trl_trainer(name, model, folder, settings=(), **arguments):
    row = {"prompt": "What is it?", "chosen": " It is Paris.", "rejected": " Hello there"}
    if name in ("GRPO", "RLOO"):
        arguments["reward_funcs"] = lambda completions, **_: [
            float(n) for n in range(len(completions))
        ]
    config = getattr(trl, f"{name}Config")(
        str(folder), bf16=False, max_steps=1, **dict(settings), **QUIET
    )
    return getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=datasets.Dataset.from_list([row] * 2),
        processing_class=tiny_tokenizer(), **arguments,
    )  # fmt: skip


def test_trainers_that_would_load_a_reference_are_refused_by_name(policy, tmp_path):
    for name in ("DPO", "KTO", "GRPO", "RLOO"):
        with pytest.raises(LorapassError, match=f"{name}Trainer would load an unquantized"):
            trl_trainer(name, policy, tmp_path, {"beta": 0.1})


@pytest.mark.slow
def test_the_remedies_that_the_refusal_names(policy, tmp_path):
    with torch.compiler.set_stance("default"):
        trainer = trl_trainer("DPO", policy, tmp_path, ref_model=copy.deepcopy(policy))
        assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    assert any(t.any() for k, t in lorapass.adapter_state(policy).items() if "lora_B" in k)
    model = lorapass.load(tmp_path / "base", Plan(rank=2, precision="fp32"))
    trainer = trl_trainer("DPO", copy.deepcopy(model), tmp_path, {"precompute_ref_log_probs": True})
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    trl_trainer("GRPO", model, tmp_path, {"beta": 0, "max_completion_length": 4}).train()
    assert any(t.any() for k, t in lorapass.adapter_state(model).items() if "lora_B" in k)
