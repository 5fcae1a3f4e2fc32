"""Print, as JSON, how much longer each first call takes than its second: `delays.py MODEL|LAYERS`.

It is a script that uses only documented names, so that another version's Python can run it.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import lorapass


def delay_of(call: Callable[[Any, dict[str, torch.Tensor]], Any], model: Any, batch: Any) -> float:
    ends = [time.monotonic()]
    for _ in range(2):
        call(model, batch)
        ends.append(time.monotonic())
    return (ends[1] - ends[0]) - (ends[2] - ends[1])


def new_modes(model_name: str) -> dict[str, float]:
    """After a first step on full rows. Short rows keep the noise of a step small."""
    model, ids = lorapass.load(model_name), torch.randint(1000, (2, 48))
    full = {"input_ids": ids, "labels": ids}
    mask = (torch.arange(48) < torch.tensor([[48], [31]])).long()
    masked = {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100), "attention_mask": mask}
    lorapass.step(model, full)
    return {
        "evaluation": delay_of(lorapass.evaluate, model, full),
        "masked batch": delay_of(lorapass.step, model, masked),
        "single row": delay_of(lorapass.step, model, {k: v[:1] for k, v in full.items()}),
    }


def first_step(layers: int) -> dict[str, float]:
    """For a tiny Llama of that depth: all of the delay, and Dynamo's own part of it."""
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, hidden_size=64, intermediate_size=128, num_attention_heads=4,
        vocab_size=256,
    )  # fmt: skip
    model, ids = (
        lorapass.transform(transformers.LlamaForCausalLM(config)),
        torch.randint(256, (2, 16)),
    )
    total = delay_of(lorapass.step, model.train(), {"input_ids": ids, "labels": ids})
    spent = torch._dynamo.utils.calculate_time_spent()
    return {"all": total, "Dynamo": spent["entire_frame_compile"] - spent["backend_compile"]}


if __name__ == "__main__":
    subject = sys.argv[1]
    print(json.dumps(first_step(int(subject)) if subject.isdecimal() else new_modes(subject)))
