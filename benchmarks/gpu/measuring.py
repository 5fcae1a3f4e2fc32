"""Train one contender for a few steps, and print its figures as JSON."""

import functools
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import lorapass
from benchmarks.gpu import baselines
from benchmarks.gpu.profiling import print_profile
from benchmarks.gpu.setting import ALPHA, RANK, SHAPES, Setting
from lorapass.conventions import IGNORED_LABEL
from lorapass.distributed.devices import choose_device
from lorapass.execution.describe import describe
from lorapass.runtime.kernels.products import has_bf16

_UNTIMED_STEPS = 3
Backward = Callable[[dict[str, Tensor]], Tensor]


def measure(name: str, setting: Setting) -> dict[str, Any]:
    """A step is forward, backward, clipping, fused AdamW and reading the loss."""
    device = choose_device("auto")
    model = _random_model(setting, device)
    prepare = _lorapass if name.startswith("lorapass") else _baseline
    backward, description = prepare(model, name, setting)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    batch, real_tokens = _random_batch(setting, model.config.vocab_size)
    gc.collect()  # The weights from before quantization.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def step() -> Tensor:
        loss = backward(batch)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    seconds, losses = [], []
    for _ in range(_UNTIMED_STEPS + setting.steps):
        began = time.perf_counter()
        losses.append(step().item())  # It waits for all of the step.
        seconds.append(time.perf_counter() - began)
    if setting.profile:
        print_profile(step)
    return {
        "description": description,
        "tokens_per_s": real_tokens / statistics.median(seconds[_UNTIMED_STEPS:]),
        "peak_bytes": torch.cuda.max_memory_allocated() if device.type == "cuda" else None,
        "first_s": seconds[0],
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }


def _random_batch(setting: Setting, vocabulary: int) -> tuple[dict[str, Tensor], int]:
    """Also its real tokens. Ragged rows range evenly from the whole length to a quarter of it."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (setting.rows, setting.tokens), generator=generator)
    if not setting.is_ragged:
        return {"input_ids": ids, "labels": ids}, ids.numel()
    lengths = torch.linspace(setting.tokens, setting.tokens / 4, setting.rows)
    is_real = torch.arange(setting.tokens) < lengths[:, None]
    labels = ids.where(is_real, IGNORED_LABEL)
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}, int(
        is_real.sum()
    )


def _random_model(setting: Setting, device: torch.device) -> Any:
    config = transformers.AutoConfig.for_model(
        **SHAPES[setting.model], max_position_embeddings=setting.tokens, use_cache=False
    )
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if has_bf16(device) else torch.float16
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def _lorapass(model: Any, name: str, setting: Setting) -> tuple[Backward, str]:
    recompute = "full" if name.endswith("recompute") else "none"
    lorapass.transform(model, lorapass.Plan(rank=RANK, alpha=ALPHA, recompute=recompute))
    return functools.partial(lorapass.step, model), f"{describe(model)}, torch {torch.__version__}"


def _baseline(model: Any, name: str, setting: Setting) -> tuple[Backward, str]:
    adapt = baselines.with_peft if setting.baseline == "peft" else baselines.with_pytorch
    description = (baselines.with_16_bit_peft if name.endswith("16bit") else adapt)(model)
    if name.endswith("recompute"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if name.startswith("compiled"):
        # The layers then share one compilation. That of the whole model takes many minutes.
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
        description += "; Inductor on each layer and on the loss"

    def backward(batch: dict[str, Tensor]) -> Tensor:
        loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
        loss.backward()
        return loss.detach()

    return backward, description


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Setting(*json.loads(sys.argv[2])))))
