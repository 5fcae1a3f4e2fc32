"""Unsloth as a contender: its CPU back end, with its defaults, under its own SFTTrainer.

It pins older libraries, so it runs in an environment of its own: see docs/performance.md.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import unsloth  # isort: skip  # It patches the libraries below, and must come first.
import datasets
import trl

from benchmarks.harness.learner import Batch, TrainerLearner
from benchmarks.harness.logged_losses import LoggedLosses
from lorapass import Plan

_LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def learner(model_name: str, adapter: Path, plan: Plan) -> TrainerLearner:
    """Its adapter has the plan's shape, but starts from values of its own."""
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        model_name, max_seq_length=4096, use_gradient_checkpointing=False
    )
    model = unsloth.FastLanguageModel.get_peft_model(
        model, r=plan.rank, lora_alpha=plan.alpha, target_modules=_LINEARS,
        use_gradient_checkpointing=False,
    )  # fmt: skip

    def fit(batches: Sequence[Batch], on_step: Callable[[float], None]) -> None:
        data = datasets.Dataset.from_list([row for batch in batches for row in _rows_of(batch)])
        with tempfile.TemporaryDirectory() as folder:
            config = trl.SFTConfig(
                output_dir=folder, per_device_train_batch_size=len(batches[0]["input_ids"]),
                gradient_accumulation_steps=1, max_steps=len(batches), learning_rate=2e-4,
                lr_scheduler_type="constant", warmup_steps=0, train_sampling_strategy="sequential",
                gradient_checkpointing=False, logging_steps=1, save_strategy="no", report_to=[],
                disable_tqdm=True,
            )  # fmt: skip
            trl.SFTTrainer(
                model=model, args=config, train_dataset=data, processing_class=tokenizer,
                callbacks=[LoggedLosses(on_step)],
            ).train()  # fmt: skip

    return TrainerLearner(model, f"Unsloth {unsloth.__version__}, model in {model.dtype}", fit)


def _rows_of(batch: Batch) -> list[dict[str, list[int]]]:
    """The batch's rows without their padding, which the trainer adds in its own way."""
    ids, labels = batch["input_ids"], batch["labels"]
    is_real = batch.get("attention_mask", ids.new_ones(ids.shape)).bool()
    return [
        {"input_ids": ids[row, real].tolist(), "labels": labels[row, real].tolist()}
        for row, real in enumerate(is_real)
    ]
