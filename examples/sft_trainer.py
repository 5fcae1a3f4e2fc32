"""A TRL `SFTTrainer` script, with one line changed. Needs `pip install trl`."""

import json
from pathlib import Path

import datasets
import transformers
import trl

import lorapass

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parent / "data" / "pirate.jsonl"

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
model = lorapass.transform(model, lorapass.Plan(rank=16))  # was: peft_config=... below

rows = [{"text": json.loads(line)["answer"]} for line in DATA.read_text().splitlines()]
config = trl.SFTConfig(
    "run-sft", learning_rate=1e-3, num_train_epochs=1, logging_steps=1, use_cpu=True, bf16=False
)
trainer = trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows))
trainer.train()
trainer.save_model()
