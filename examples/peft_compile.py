"""A PEFT + bitsandbytes script, with one line added. Needs `pip install peft bitsandbytes`."""

import json
from pathlib import Path

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parent / "data" / "pirate.jsonl"

in_4bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained(
    MODEL, quantization_config=in_4bit, device_map="cpu", use_cache=False
)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
model = torch.compile(model, backend="lorapass")  # the one line

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
text = " ".join(json.loads(line)["answer"] for line in DATA.read_text().splitlines())
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
for ids in tokenizer(text, return_tensors="pt").input_ids[0, :384].view(6, 1, 64):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
model.save_pretrained("run-peft")
