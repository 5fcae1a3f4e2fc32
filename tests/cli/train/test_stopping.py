"""A run with default settings keeps its work, however it is ended."""

import os
import pty
import signal
import time

import pytest

from tests.cli.runs import (
    LORAPASS,
    adapter_of,
    any_ended,
    checkpoints_of,
    forked,
    forked_ranks,
    rank_environments,
    started,
    statuses_of,
    steps_in,
    wait_until,
)
from tests.support.models import quick_and_slow

SIGNALS = ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"]


@pytest.fixture
def train(checkpoint, rows, tmp_path):
    return "train", "--model", checkpoint, "--data", rows, "--out", tmp_path / "run"


def assert_last_step_is_saved(run):
    assert checkpoints_of(run) == [f"step-{steps_in(run):08d}"]
    assert adapter_of(run) == adapter_of(run / "checkpoints" / checkpoints_of(run)[0])


def run_with_slow_steps(arguments, seconds):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from lorapass.cli import main
    from lorapass.training import session

    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(seconds))
    session.time = type("Clock", (), {"monotonic": lambda: sum(steps)})
    main(list(map(str, arguments)))


def test_checkpoints_follow_the_clock(train, tmp_path):
    command = (*train, "--steps", 7, "--keep-checkpoints", 9)
    with forked(run_with_slow_steps, command, 60, log=tmp_path / "log") as process:
        assert statuses_of([process]) == [0]
    assert checkpoints_of(tmp_path / "run") == [f"step-{step:08d}" for step in (3, 6, 7)]


@pytest.mark.slow
def test_ranks_whose_clocks_differ_save_together(train, tmp_path):
    command = (*train, "--steps", 5, "--keep-checkpoints", 9, "--pp", 2)
    first, second = rank_environments(2)
    with (
        forked(run_with_slow_steps, command, 1, log=tmp_path / "log", environment=first) as one,
        forked(run_with_slow_steps, command, 90, log=tmp_path / "log", environment=second) as other,
    ):
        assert statuses_of([one, other]) == [0, 0]
    assert checkpoints_of(tmp_path / "run") == [f"step-{step:08d}" for step in (2, 4, 5)]


@pytest.mark.parametrize("name", quick_and_slow(SIGNALS, ["SIGHUP"]))
def test_a_signal_to_end_saves_the_run(train, tmp_path, name):
    with forked_ranks(*train, "--steps", 10**6, ranks=1, logs=tmp_path) as processes:
        wait_until(lambda: steps_in(tmp_path / "run"), any_ended(processes))
        os.kill(processes[0].pid, signal.Signals[name])
        assert statuses_of(processes) == [128 + signal.Signals[name]]
    assert_last_step_is_saved(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), ("--dp", 2)])
def test_a_run_whose_terminal_closes_is_saved(train, tmp_path, layout):
    screen, terminal = pty.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": {**os.environ, "TERM": "xterm"}}
    with started(*LORAPASS, *train, "--steps", 10**6, *layout, **options) as process:
        os.close(terminal)
        shown = b""
        while b" left" not in shown:
            shown += os.read(screen, 4096)
        os.close(screen)
        time.sleep(1)  # The bar redraws itself in the meantime.
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=300) == 129
    assert_last_step_is_saved(tmp_path / "run")
