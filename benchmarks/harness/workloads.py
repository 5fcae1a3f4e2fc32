"""The work that contenders are given."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from benchmarks.harness import report
from benchmarks.harness.learner import Batch
from benchmarks.harness.measurement import Workload
from benchmarks.harness.ours import save_initial_adapter
from benchmarks.harness.texts import GSM8K, real_text
from lorapass import Plan
from lorapass.data.batches import IGNORED_LABEL, training_batches
from lorapass.data.examples import load_examples
from lorapass.pretrained import open_pretrained

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
# An eighth of Llama 2 7B's layers, and of its vocabulary.
WIDE = transformers.LlamaConfig(num_hidden_layers=4, vocab_size=4000)

Workloads = contextlib.AbstractContextManager[Workload]


@contextlib.contextmanager
def of_batches(model: str, batches: list[Batch], warmup: int) -> Iterator[Workload]:
    """With the adapter that every contender starts from."""
    report.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        # This also reads the checkpoint once, so that no contender waits for the disk.
        save_initial_adapter(model, Path(folder, "adapter"), Plan())
        yield Workload(model, Path(folder, "adapter"), batches, warmup)


def full_batches(model: str, rows: int, length: int, steps: int, warmup: int) -> Workloads:
    """Real text, with no padding."""
    corpus = real_text()
    batches = corpus.full_batches(open_pretrained(model).tokenizer(), warmup + steps, rows, length)
    print(f"{model}, {rows} x {length} tokens of {corpus.name}; median of {steps} steps")
    return of_batches(model, batches, warmup)


def gsm8k_batches(
    model: str, rows: int, steps: int, warmup: int, prompt_tokens: int = 0
) -> Workloads:
    """The first batches of `lorapass train`: shuffled rows, padded, with labels on the answers.

    Every row begins with the same `prompt_tokens` tokens of text, as after a system prompt.
    """
    pretrained = open_pretrained(model)
    examples = load_examples(GSM8K / "train.jsonl", pretrained.tokenizer(), pretrained.config)
    batches = list(itertools.islice(training_batches(examples, rows, seed=0), warmup + steps))
    if prompt_tokens:
        (prompt,) = real_text().full_batches(pretrained.tokenizer(), 1, 1, prompt_tokens)
        batches = [_after(prompt["input_ids"].expand(rows, -1), batch) for batch in batches]
    real = torch.cat([batch["attention_mask"].flatten() for batch in batches[warmup:]])
    print(f"{model}, {rows} GSM8K rows, {1 - real.float().mean():.0%} padding; {steps} steps")
    return of_batches(model, batches, warmup)


def _after(prompt: torch.Tensor, batch: Batch) -> Batch:
    starts = {
        "input_ids": prompt,
        "attention_mask": torch.ones_like(prompt),
        "labels": torch.full_like(prompt, IGNORED_LABEL),
    }
    return {name: torch.cat([start, batch[name]], 1) for name, start in starts.items()}


def random_model(
    config: transformers.PretrainedConfig, rows: int, length: int, steps: int, warmup: int
) -> Workloads:
    """Random weights and random tokens."""
    torch.manual_seed(0)
    tokens = torch.randint(config.vocab_size, (warmup + steps, rows, length))
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens]
    print(f"a random {config.model_type}, {rows} x {length} tokens; median of {steps} steps")
    return random_weights(config, batches, warmup)


@contextlib.contextmanager
def random_weights(
    config: transformers.PretrainedConfig, batches: list[Batch], warmup: int
) -> Iterator[Workload]:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        del model
        with of_batches(folder, batches, warmup) as workload:
            yield workload
