"""A whole run of TRL's SFTTrainer on a 4-bit model, with PEFT's adapter or with ours."""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

import lorapass
from benchmarks.harness import peer
from benchmarks.harness.measurement import Workload


class _StepEnds(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.monotonic())


def train(workload: Workload, is_ours: bool) -> tuple[float, list[float]]:
    """Tokens per second, and each step's loss."""
    model = peer.quantized_base(workload.model_name, lorapass.Plan())
    is_bf16 = model.dtype == torch.bfloat16
    if is_ours:
        lorapass.load_adapter(lorapass.transform(model), workload.adapter)
    else:
        model = peer.adapted(model, workload.adapter).model
    ids, ends = [batch["input_ids"] for batch in workload.batches], _StepEnds()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = trl.SFTConfig(
            folder, per_device_train_batch_size=len(ids[0]), max_steps=len(ids), max_length=None,
            learning_rate=2e-4, bf16=is_bf16, gradient_checkpointing=False, use_cpu=True,
            logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"input_ids": torch.cat(ids).tolist()})
        trainer = trl.SFTTrainer(model, config, train_dataset=data, callbacks=[ends])
        trainer.train()
    spans = itertools.pairwise(ends.times[workload.warmup_steps - 1 :])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return ids[0].numel() / statistics.median(end - start for start, end in spans), losses
