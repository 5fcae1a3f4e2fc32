"""A training loop of your own. The same file runs under both commands:

python examples/training_loop.py
torchrun --nproc-per-node 2 examples/training_loop.py
"""

import json
import os
from pathlib import Path

import torch
from transformers import AutoTokenizer

import lorapass

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parent / "data" / "pirate.jsonl"

ranks = int(os.environ.get("WORLD_SIZE", "1"))
model = lorapass.load(MODEL, lorapass.Plan(rank=8, tp=ranks, sp=ranks > 1))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
texts = [json.loads(line)["answer"] for line in DATA.read_text().splitlines()]
for first in range(0, len(texts), 4):
    batch = dict(tokenizer(texts[first : first + 4], padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = lorapass.step(model, batch)
    lorapass.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if os.environ.get("RANK", "0") == "0":
        print(f"loss {loss:.4f}")

lorapass.save_adapter(model, "run-loop")
