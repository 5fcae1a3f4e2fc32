"""Writes `stored/`. Run it with the lorapass of the release that is to be held, in an empty folder:

    python -P CHECKOUT/tests/release/write_files.py

That release's own `tests` package must be importable too. All paths are relative, so that the
files hold none of the machine's. The rows are model-written.
"""

import json
import shutil
from pathlib import Path

import safetensors.torch
import torch
import transformers
from click.testing import CliRunner

import lorapass
from lorapass.cli import main
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    SUMS,
    save_checkpoint,
    tiny_tokenizer,
    write_rows,
)
from tests.support.models import ragged_batch, randomized, tiny_model

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 1}
TRAIN = "train --rank 2 --steps 4 --save-every 2 --lr 0.01"
TRAINER = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
TRAINER |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "max_steps": 4}
TRAINER |= {"save_steps": 2}
TRAINER_PLAN = {"rank": 2, "dropout": 0.1, "precision": "fp32"}


def trainer_rows():
    batch = ragged_batch((9, 4, 7, 9, 5, 8, 6, 9))
    return [{key: value[row] for key, value in batch.items()} for row in range(8)]


def command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_adapter(name, base, **settings):
    model = lorapass.load(base, lorapass.Plan(rank=2, precision="fp32", **settings))
    torch.manual_seed(2)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
        lorapass.save_adapter(model, name)
        logits = model.eval()(input_ids=ragged_batch((6,))["input_ids"]).logits
    safetensors.torch.save_file({"logits": logits.clone()}, f"{name}/computed.safetensors")
    return model


def write_run(run, flags):
    command(f"{TRAIN} --out {run} {flags}")
    Path(run, "loss.png").unlink()
    shutil.rmtree(Path(run, "checkpoints", "step-00000004"))


def write_runs():
    write_rows(Path("rows.jsonl"))
    exact = "--data rows.jsonl --precision fp32"
    write_run("run", f"--model base {exact} --dropout 0.1 --eval-data rows.jsonl")
    # Default settings, and a row beyond the default length.
    write_rows(Path("long-rows.jsonl"), [*SUMS[:7], {"question": "Count.", "answer": "1 " * 600}])
    write_run("cut-run", "--model base --data long-rows.jsonl")
    shutil.copytree("base", "dated-base")
    dated = "Today is {{ strftime_now('%d %b %Y') }}.\n" + CHAT_TEMPLATE
    Path("dated-base/chat_template.jinja").write_text(dated)
    write_run("dated-run", f"--model dated-base {exact}")
    shutil.move("dated-base/chat_template.jinja", "dated-template.jinja")
    shutil.rmtree("dated-base")


def vision_model(width):
    """Its checkpoint declares a class with a vision tower, and names its tensors accordingly."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 305, "hidden_size": width, "intermediate_size": 2 * width}
    text |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": width, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return randomized(transformers.Qwen3_5ForConditionalGeneration(config))


def write_runs_of_other_families():
    """The release gave the first keys, and the second targets, that PEFT does not take."""
    vision_model(8).save_pretrained("vision-base")
    sizes = {"vocab_size": 305, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1}
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    randomized(mamba).save_pretrained("mamba-base")
    for family in ("vision", "mamba"):
        tiny_tokenizer().save_pretrained(f"{family}-base")
        flags = f"--model {family}-base --data rows.jsonl --precision fp32"
        write_run(f"{family}-run", flags)


def write_trainer_checkpoint():
    model = lorapass.load("base", lorapass.Plan(**TRAINER_PLAN))
    arguments = transformers.TrainingArguments("trainer", **TRAINER)
    trainer = transformers.Trainer(model, arguments, train_dataset=trainer_rows())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path("trainer/losses.json").write_text(json.dumps(losses))
    lorapass.save_adapter(model, "trainer/final")
    shutil.rmtree("trainer/checkpoint-4")
    Path("trainer/checkpoint-2/training_args.bin").unlink()  # A Trainer never reads it.


if __name__ == "__main__":
    save_checkpoint(Path("base"), **SIZES)
    tiny_model("mixtral", **SIZES, num_local_experts=3).save_pretrained("sparse-base")
    state = write_adapter("adapter", "base").state_dict()
    torch.save(state, "state_dict.pt")
    write_adapter("dora-adapter", "base", dora=True, quant="fp4", train_modules=["model.norm"])
    write_adapter("sparse-adapter", "sparse-base")
    write_runs()
    write_runs_of_other_families()
    write_trainer_checkpoint()
    Path("plan.toml").write_text(command("plan base --ranks 2 --memory 4GiB --rank 2 --dora"))
    Path("report.json").write_text(command("inspect base --json --tp 2 --sp --rank 2"))
    Path("verify.json").write_text(command("verify base --json --precision fp32 --rank 2"))
