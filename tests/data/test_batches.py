import itertools

import pytest
import torch
import transformers

from lorapass.data.batches import collate, evaluation_batches, rows_of_step, training_batches
from lorapass.data.examples import load_examples
from tests.support.checkpoints import tiny_tokenizer, write_rows


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")
    return load_examples(path, tiny_tokenizer(), transformers.LlamaConfig())


def test_each_epoch_takes_every_row_once_in_its_own_order():
    def order(steps, seed):
        return [row for step in steps for row in rows_of_step(step, 10, 4, seed)]

    orders = [order((1, 2, 3), 0), order((4, 5, 6), 0), order((1, 2, 3), 1), list(range(10))]
    assert all(sorted(rows) == list(range(10)) for rows in orders)
    assert len(set(map(tuple, orders))) == 4


def test_a_stream_can_begin_at_any_step(examples):
    unbroken = list(itertools.islice(training_batches(examples, 4, seed=5), 8))
    resumed = list(itertools.islice(training_batches(examples, 4, seed=5, first_step=3), 6))
    torch.testing.assert_close(resumed, unbroken[2:])


def test_padding_is_masked_but_the_same_token_at_an_answers_end_is_not(examples):
    batch = collate(examples, [0, 2])
    length, width = len(examples[0][0]), len(examples[2][0])
    padding = width - length
    assert padding > 0
    assert batch["input_ids"][0, length - 1 :].tolist() == [examples.pad_id] * (padding + 1)
    assert batch["labels"][0, length - 1 :].tolist() == [examples.pad_id] + [-100] * padding
    assert batch["attention_mask"].tolist() == [[1] * length + [0] * padding, [1] * width]


def test_evaluation_sees_every_token_once(examples):
    seen = [b["input_ids"][b["attention_mask"].bool()] for b in evaluation_batches(examples, 3)]
    assert sorted(torch.cat(seen).tolist()) == sorted(examples.tokens.tolist())
