"""BERT with a trained head learns to tell a pirate from other people, and PEFT loads the result.

Needs `pip install peft`.
"""

import json
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lorapass

MODEL = "google-bert/bert-base-uncased"
DATA = Path(__file__).parent / "data" / "pirate.jsonl"

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
lorapass.transform(model.train(), lorapass.Plan(rank=8, train_modules=["classifier"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)

rows = [json.loads(line) for line in DATA.read_text().splitlines()]
for first in range(0, len(rows), 4):
    texts = [row[key] for row in rows[first : first + 4] for key in ("question", "answer")]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    loss = lorapass.step(model, {**batch, "labels": torch.arange(len(texts)) % 2})
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss:.4f}")
lorapass.save_adapter(model, "run-classifier")

base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
loaded = PeftModel.from_pretrained(base, "run-classifier")
for text in ("Where is the station?", "Arr, yonder she lies, matey!"):
    logits = loaded(**tokenizer(text, return_tensors="pt")).logits
    print(f"{logits.softmax(-1)[0, 1]:.0%} pirate: {text}")
