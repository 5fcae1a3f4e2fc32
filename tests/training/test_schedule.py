from pathlib import Path

import pytest

from lorapass.training.schedule import learning_rate, warmup_steps
from lorapass.training.settings import TrainingSettings


@pytest.mark.parametrize(
    ("decay", "warmup", "expected"),
    [
        ("linear", 2, [4, 8, 8, 6, 4, 2]),
        ("linear", 0, [8, 6, 4, 2]),
        ("cosine", 0.25, [8, 8, 6, 2]),
        ("constant", 0.5, [4, 8, 8, 8]),
        ("linear", 4, [2, 4]),
        ("cosine", 0.05, [8]),
    ],
)
def test_rates(decay, warmup, expected):
    steps = len(expected)
    rates = [learning_rate(step, steps, 8, decay, warmup) for step in range(1, steps + 1)]
    assert rates == pytest.approx(expected)


def test_float_error_adds_no_warmup_step():
    assert warmup_steps(0.07, 100) == 7


@pytest.mark.parametrize(
    ("steps", "epochs", "expected"),
    [(None, None, 3), (7, None, 7), (None, 2, 6), (None, 0.5, 2), (7, 2, 6), (4, 2, 4)],
)
def test_length_of_a_run(steps, epochs, expected):
    settings = TrainingSettings("model", Path("rows"), steps=steps, epochs=epochs, batch_size=4)
    assert settings.total_steps(rows=10) == expected
