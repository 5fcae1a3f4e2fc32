"""A `transformers.Trainer` script, with one line changed."""

import json
from pathlib import Path

import transformers

import lorapass

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parent / "data" / "pirate.jsonl"

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
model = lorapass.transform(model, lorapass.Plan(rank=16))  # was: peft.get_peft_model(model, ...)

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
rows = [tokenizer(json.loads(line)["answer"]) for line in DATA.read_text().splitlines()]
arguments = transformers.TrainingArguments(
    "run-trainer", learning_rate=1e-3, num_train_epochs=1, logging_steps=1, use_cpu=True
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, arguments, collator, train_dataset=rows)
trainer.train()
trainer.save_model()
