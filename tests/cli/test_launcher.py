"""The launcher, with ranks that load no model and only act out a fault."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from lorapass.errors import RunError
from tests.cli.runs import (
    TORCHRUN,
    any_ended,
    forked,
    free_port,
    is_gone,
    started,
    statuses_of,
    wait_until,
)

# Each rank waits for the other, then runs its own argument. It outlasts every signal but SIGKILL.
RANK = """
import json, os, pathlib, signal, sys, time
from lorapass.cli.rank_process import acting_as_a_rank
from lorapass.errors import DataError, PeerError

def fail(error):
    raise error

def wait():
    time.sleep(999)

def linger():
    time.sleep(28)  # The agent by itself would end it after 30 seconds.
    print("this rank was left running", flush=True)

def stop_on_signal():
    sys.exit(128 + signal.sigwait(STOPS))

STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}
with acting_as_a_rank():
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
    (folder / f"{rank}.draft").write_text(json.dumps({**os.environ, "pid": os.getpid()}))
    (folder / f"{rank}.draft").rename(folder / f"{rank}.json")
    while len(list(folder.glob("*.json"))) < 2:
        time.sleep(0.01)
    exec(sys.argv[2 + rank])
"""
PEER_LOST = "fail(PeerError('a peer is lost'))"


def launch_two(folder, *acts):
    import torch

    from lorapass.cli.launcher import launch

    torch.set_num_threads(2)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    try:
        return launch(["-c", RANK, str(folder), *acts], ranks=2)
    except RunError as error:
        print(f"refused: {error}")
        return 2


def launched(folder, *acts):
    return forked(launch_two, folder, *acts, log=folder / "log")


def ranks_of(launcher, folder):
    wait_until(lambda: len(list(folder.glob("*.json"))) == 2, any_ended([launcher]))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("acts", "status", "shown"),
    [
        (["pass", "print('${local_rank} $$')"], 0, "${local_rank} $$\n"),
        (["fail(DataError('bad row'))"] * 2, 2, "refused: bad row\n"),
        (["linger()", "fail(DataError('bad row'))"], 2, "refused: rank 1: bad row\n"),
        ([PEER_LOST, "fail(DataError('bad row'))"], 2, "refused: rank 1: bad row\n"),
        ([PEER_LOST, "os.kill(os.getpid(), signal.SIGSTOP)"], 2, "rank 0: a peer is lost\n"),
        ([PEER_LOST, "os.kill(os.getpid(), signal.SIGKILL)"], 2, "when memory runs out\n"),
    ],
)
def test_a_job_ends_with_one_line_on_its_cause(tmp_path, acts, status, shown):
    with launched(tmp_path, *acts) as launcher:
        assert statuses_of([launcher]) == [status]
    log = (tmp_path / "log").read_text()
    assert (log.endswith(shown), log.count("\n")) == (True, 1), log


def test_a_fault_shows_its_traceback_first(tmp_path):
    with launched(tmp_path, PEER_LOST, "1 / 0") as launcher:
        assert statuses_of([launcher]) == [1]
    log = (tmp_path / "log").read_text()
    assert log.startswith("Traceback")
    assert log.endswith("division by zero\nRank 1 failed with exit status 1.\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
def test_a_stop_signal_reaches_every_rank_but_a_hangup_under_nohup_none(tmp_path, number):
    with launched(tmp_path, *["stop_on_signal()"] * 2) as launcher:
        ranks_of(launcher, tmp_path)
        os.kill(launcher.pid, signal.SIGHUP)
        os.kill(launcher.pid, number)
        assert statuses_of([launcher]) == [128 + number]
    assert (tmp_path / "log").read_text() == ""


def test_a_second_ctrl_c_ends_ranks_that_do_not_stop(tmp_path):
    with launched(tmp_path, "wait()", "wait()") as launcher:
        ranks_of(launcher, tmp_path)
        while not (tmp_path / "log").read_text() and launcher.is_alive():
            os.kill(launcher.pid, signal.SIGINT)
            time.sleep(1)
    assert (tmp_path / "log").read_text().startswith("Stopped before saving.\n")


def test_ranks_share_the_cores_stay_on_loopback_and_die_with_the_launcher(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with launched(tmp_path, "wait()", "wait()") as launcher:
        ranks = ranks_of(launcher, tmp_path)
        assert [rank["OMP_NUM_THREADS"] for rank in ranks] == ["1", "1"]
        sockets = psutil.Process(launcher.pid).net_connections()
        listening = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
        assert listening == [("127.0.0.1", int(ranks[0]["MASTER_PORT"]))]
        processes = [psutil.Process(rank["pid"]) for rank in ranks]
        launcher.kill()
        wait_until(lambda: all(map(is_gone, processes)))


def test_ranks_die_with_torchrun(tmp_path):
    command = (
        *TORCHRUN,
        "--nproc-per-node",
        2,
        "--master-port",
        free_port(),
        "--log-dir",
        tmp_path,
    )
    command += ("--no-python", sys.executable, "-c", RANK, tmp_path, "wait()", "wait()")
    with started(*command) as torchrun:
        wait_until(lambda: len(list(tmp_path.glob("*.json"))) == 2, torchrun.poll)
        processes = psutil.Process(torchrun.pid).children()
        assert len(processes) == 2
        torchrun.kill()
        wait_until(lambda: all(map(is_gone, processes)))
