"""TRL's DPO and GRPO trainers on PEFT with unquantized weights, at their fastest settings.

Those are no gradient checkpointing, and no padding beyond a batch's longest row.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import transformers
import trl

from benchmarks.harness import peer
from benchmarks.harness.answers import LEARNING_RATE, prompt_and_answer, variety
from benchmarks.harness.learner import Batch, TrainerLearner
from benchmarks.harness.logged_losses import LoggedLosses
from lorapass import Plan

_SETTINGS: dict[str, Any] = {
    "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "use_cpu": True, "bf16": False,
    "gradient_checkpointing": False, "pad_to_multiple_of": None, "logging_steps": 1,
    "save_strategy": "no", "report_to": [], "disable_tqdm": True,
}  # fmt: skip


class _DPOTrainerOnTokens(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def dpo(model_name: str, adapter: Path, plan: Plan) -> TrainerLearner:
    def trainer(model: Any, batches: Sequence[Batch], folder: str) -> Any:
        rows = [prompt_and_answer(b, row) for b in batches for row in range(len(b["input_ids"]))]
        pairs = [
            {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
            for (prompt, chosen), (_, rejected) in zip(rows[0::2], rows[1::2], strict=True)
        ]
        config = trl.DPOConfig(
            folder, per_device_train_batch_size=len(pairs) // len(batches), max_steps=len(batches),
            train_sampling_strategy="sequential", **_SETTINGS,
        )  # fmt: skip
        data = datasets.Dataset.from_list(pairs)
        return _DPOTrainerOnTokens(model, args=config, train_dataset=data)

    return _learner(model_name, adapter, plan, trainer)


def grpo(model_name: str, adapter: Path, plan: Plan) -> TrainerLearner:
    def trainer(model: Any, batches: Sequence[Batch], folder: str) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
        prompts = [tokenizer.decode(prompt_and_answer(batch, 0)[0]) for batch in batches]
        samples, length = len(batches[0]["input_ids"]), len(prompt_and_answer(batches[0], 0)[1])
        config = trl.GRPOConfig(
            folder, per_device_train_batch_size=samples, num_generations=samples,
            max_completion_length=length, max_steps=len(batches), shuffle_dataset=False,
            generation_kwargs={"min_new_tokens": length, "use_cache": True}, **_SETTINGS,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"prompt": prompts})
        return trl.GRPOTrainer(model, variety, config, data, processing_class=tokenizer)

    return _learner(model_name, adapter, plan, trainer)


def _learner(
    model_name: str, adapter: Path, plan: Plan, trainer_of: Callable[..., Any]
) -> TrainerLearner:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    learner = peer.unquantized(model_name, adapter, plan)

    def fit(batches: Sequence[Batch], on_step: Callable[[float], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_of(learner.model, batches, folder)
            trainer.add_callback(LoggedLosses(on_step))
            trainer.train()

    return TrainerLearner(learner.model, f"TRL {trl.__version__}, {learner.description}", fit)
