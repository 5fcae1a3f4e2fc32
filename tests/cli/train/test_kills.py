"""Runs that are killed, or that lose their disk."""

import os
import random
import signal
import subprocess
import time

import pytest

from tests.cli.runs import (
    adapter_of,
    any_ended,
    checkpoints_of,
    contents,
    curve_of,
    forked_ranks,
    statuses_of,
    steps_in,
    wait_until,
)
from tests.support.checkpoints import save_checkpoint

ONE, PIPELINE = (1, ()), (2, ("--pp", 2, "--microbatches", 2))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("model"), num_hidden_layers=1, attention_dropout=0.1
    )


@pytest.mark.parametrize(
    ("layout", "kills"),
    [
        pytest.param(ONE, 2, id="one"),
        pytest.param(PIPELINE, 6, id="pipeline", marks=pytest.mark.slow),
        pytest.param(ONE, 20, id="one-often", marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_at_random_moments_ends_bit_equal(model, rows, tmp_path, layout, kills):
    ranks, flags = layout
    # The rate does not depend on the run's length, which depends on when the kills land.
    train = ("train", "--model", model, "--data", rows, "--lr-schedule", "constant")
    train += ("--warmup", 20, "--lr", 0.01, "--dropout", 0.1, "--resume", *flags)
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    saving = (*train, "--out", run, "--save-every", 2)
    chance, saves_cut_short = random.Random(0), 0
    draft = run / "checkpoints" / ".draft"
    for kill in range(kills):
        target = steps_in(run) + chance.randint(1, 4)
        with forked_ranks(*saving, "--steps", 10**6, ranks=ranks, logs=tmp_path) as processes:
            wait_until(lambda target=target: steps_in(run) >= target, any_ended(processes))
            if kill % 2:
                time.sleep(chance.uniform(0, 0.03))
                chance.choice(processes).kill()
            else:
                _kill_while_saving(processes, draft)
            statuses_of(processes)
        saves_cut_short += draft.exists()
    assert saves_cut_short

    steps = steps_in(run) // 2 * 2 + 4
    for command in (saving, (*train, "--out", unbroken)):
        with forked_ranks(*command, "--steps", steps, ranks=ranks, logs=tmp_path) as processes:
            assert statuses_of(processes) == [0] * ranks
    assert [line["step"] for line in curve_of(run)] == list(range(1, steps + 1))
    assert curve_of(run) == curve_of(unbroken)
    assert adapter_of(run) == adapter_of(unbroken)
    assert checkpoints_of(run) == [f"step-{step:08d}" for step in (steps - 2, steps)]
    assert "damaged" not in (tmp_path / "0.log").read_text()


def _kill_while_saving(processes, draft):
    while True:
        assert not any_ended(processes)()
        if draft.exists():
            os.kill(processes[0].pid, signal.SIGSTOP)
            if draft.exists():
                return processes[0].kill()
            os.kill(processes[0].pid, signal.SIGCONT)
        time.sleep(0.0005)


def test_a_folder_takes_one_run_at_a_time_until_sigterm_saves_it(cli, checkpoint, rows, tmp_path):
    run = tmp_path / "run"
    train = ("train", "--model", checkpoint, "--data", rows, "--out", run, "--steps", 10**6)
    with forked_ranks(*train, ranks=1, logs=tmp_path) as processes:
        wait_until(lambda: steps_in(run), any_ended(processes))
        for flag in ("--resume", "--overwrite"):
            second = cli(*train, flag)
            assert (second.exit_code, "in use by another run" in second.stderr) == (2, True)
        processes[0].terminate()
        assert statuses_of(processes) == [143]
    assert checkpoints_of(run) == [f"step-{steps_in(run):08d}"]
    assert adapter_of(run) == adapter_of(run / "checkpoints" / checkpoints_of(run)[0])


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("this user cannot mount a file system")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, checkpoint, rows, small_disk):
    train = ("train", "--model", checkpoint, "--data", rows, "--out", small_disk, "--resume")
    result = cli(*train, "--steps", 99, "--save-every", 1, "--keep-checkpoints", 99)
    assert result.exit_code == 2
    assert "No space left on device" in result.stderr
    *older, last = checkpoints_of(small_disk)
    assert result.stderr.endswith(f"{last}\n")
    assert len(older) + 2 == steps_in(small_disk)
    saved = contents(small_disk / "checkpoints" / last)

    subprocess.run(["mount", "-o", "remount,size=9m", small_disk], check=True)
    result = cli(*train, "--steps", len(older) + 1)
    assert f"resuming after step {len(older) + 1}" in result.stderr
    assert adapter_of(small_disk) == saved["adapter_model.safetensors"]
