"""Batches of real text: GSM8K where it is at hand, else Python's own reference manual."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks.harness.learner import Batch
from lorapass.data.batches import IGNORED_LABEL

GSM8K = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k"


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: list[str]

    def full_batches(self, tokenizer: Any, steps: int, rows: int, length: int) -> list[Batch]:
        """Documents end to end, with no padding and a label on every token."""
        tokens = itertools.chain.from_iterable(
            [*tokenizer.encode(document, verbose=False), tokenizer.eos_token_id]
            for document in itertools.cycle(self.documents)
        )
        ids = torch.tensor(list(itertools.islice(tokens, steps * rows * length)))
        batches = [each.clone() for each in ids.view(steps, rows, length)]
        return [{"input_ids": each, "labels": each} for each in batches]

    def ragged_batch(self, tokenizer: Any, lengths: Sequence[int]) -> Batch:
        """Right-padded rows of these lengths."""
        ids = self.full_batches(tokenizer, 1, len(lengths), max(lengths))[0]["input_ids"]
        is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return {
            "input_ids": ids.masked_fill(~is_real, tokenizer.eos_token_id),
            "attention_mask": is_real.long(),
            "labels": ids.masked_fill(~is_real, IGNORED_LABEL),
        }


def real_text() -> Corpus:
    path = GSM8K / "train.jsonl"
    if not path.exists():
        name = "the Python language reference (a stand-in: ../shared/data/gsm8k is absent)"
        return Corpus(name, list(topics.values()))
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return Corpus("GSM8K", [f"{row['question']}\n{row['answer']}" for row in rows])
