"""Which cores real ranks end up on."""

import os
import threading

import psutil
import pytest
import torch

import lorapass
from lorapass.distributed import placement
from lorapass.distributed.mesh import join
from lorapass.runtime.host.cores import allowed_cpus, cores_of
from tests.support.ranks import run_ranks

CPUS = [min(core) for core in cores_of(allowed_cpus())[:2]]

pytestmark = pytest.mark.skipif(
    len(CPUS) < 2 or torch.cuda.is_available() or not hasattr(os, "sched_setaffinity"),
    reason="ranks are not pinned here",
)


def placed(affinities, threads, variables):
    """The affinities that this rank's threads have once it has joined, and torch's threads."""
    os.sched_setaffinity(0, affinities[int(os.environ["RANK"])])
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(variables)
    torch.set_num_threads(threads)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for plan in (lorapass.Plan(tp=2), lorapass.Plan(dp=2)):  # The second divides nothing again.
        join(plan)
    found = {frozenset(os.sched_getaffinity(each.id)) for each in psutil.Process().threads()}
    return [set(each) for each in found], torch.get_num_threads()


BOTH, APART = [set(CPUS)] * 2, [{cpu} for cpu in CPUS]


@pytest.mark.parametrize(
    ("given", "threads", "variables", "expected", "expected_threads"),
    [
        pytest.param(BOTH, 1, {"OMP_NUM_THREADS": "1"}, APART, 1, id="as a launcher starts them"),
        pytest.param(BOTH, 2, {}, APART, 1, id="with torch's default threads"),
        pytest.param(APART[::-1], 1, {}, APART[::-1], 1, id="pinned by the user"),
        pytest.param(BOTH, 2, {"OMP_NUM_THREADS": "2"}, BOTH, 2, id="with more threads"),
        pytest.param(BOTH, 1, {"OMP_PROC_BIND": "false"}, BOTH, 1, id="left free by the user"),
    ],
)
def test_ranks_get_cores_of_their_own_unless_the_user_has_chosen(
    given, threads, variables, expected, expected_threads
):
    results = run_ranks(2, placed, given, threads, variables)
    assert results == [([cpus], expected_threads) for cpus in expected]


def test_hosts_of_one_name_divide_nothing(monkeypatch):
    monkeypatch.setattr(
        placement, "from_everyone", lambda own: [own, (own[0], "another host's", own[2])]
    )
    monkeypatch.setattr(placement, "share_of", lambda *_: pytest.fail("it has divided the cores"))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    placement.pin_local_ranks()


def test_ranks_that_inherit_one_core_from_a_bound_launcher_are_told(monkeypatch, notices):
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    monkeypatch.setattr(placement, "allowed_cpus", lambda: frozenset(CPUS[:1]))
    monkeypatch.setattr(placement, "from_everyone", lambda own: [own, own])
    placement.pin_local_ranks()
    (told,) = notices()
    assert "under OMP_PROC_BIND, 2 ranks TAKE TURNS on the same 1 core." in told
