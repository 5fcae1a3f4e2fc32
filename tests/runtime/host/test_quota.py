"""How many threads run under a CPU quota, and whether they spin."""

import os

import pytest
import torch

from lorapass.distributed import placement
from lorapass.runtime.host import cgroups, quota


@pytest.fixture
def under_quota(monkeypatch):
    """A function that makes this a host of 64 cores with that quota, and those variables alone."""

    def enter(cores, cpus=64, **variables):
        threads = [int(variables.get("OMP_NUM_THREADS", "64").partition(",")[0])]
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(cgroups, "cpu_quota", lambda: cores)
        monkeypatch.setattr(placement, "allowed_cpus", lambda: frozenset(range(cpus)))
        monkeypatch.setattr(placement, "cores_of", lambda cpus: [{n} for n in cpus])
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
        monkeypatch.setattr(torch, "set_num_threads", threads.append)

    placement.fit_threads_to_quota.cache_clear()
    return enter


@pytest.mark.parametrize(
    ("cores", "variables", "threads", "policy"),
    [
        (None, {}, 64, None),
        (100, {}, 64, None),
        (4, {}, 4, None),
        (2.5, {}, 3, "PASSIVE"),
        (0.2, {}, 1, None),
        (8, {"LOCAL_WORLD_SIZE": "4"}, 2, None),
        (4, {"OMP_NUM_THREADS": "2"}, 2, None),
        (4, {"OMP_NUM_THREADS": "16,2"}, 16, "PASSIVE"),
        (4, {"OMP_NUM_THREADS": "4", "LOCAL_WORLD_SIZE": "2"}, 4, "PASSIVE"),
        (4, {"OMP_NUM_THREADS": "16", "OMP_WAIT_POLICY": "active"}, 16, "active"),
    ],
)
def test_a_command_fits_the_quota_or_stops_spinning(
    under_quota, notices, cores, variables, threads, policy
):
    under_quota(cores, **variables)
    quota.choose_wait_policy()
    placement.fit_threads_to_quota()
    assert (torch.get_num_threads(), os.environ.get("OMP_WAIT_POLICY")) == (threads, policy)
    assert quota.may_spin(threads) == (policy != "PASSIVE")
    assert not notices()


@pytest.mark.parametrize(
    ("cores", "cpus", "variables", "threads"),
    [
        (None, 4, {}, 4),
        (8, 4, {"OMP_PROC_BIND": "FALSE"}, 4),
        (2, 4, {}, 2),
        (None, 4, {"OMP_NUM_THREADS": "16"}, 16),
        pytest.param(None, 1, {"OMP_PLACES": "cores"}, 64, id="only the main thread is bound"),
    ],
)
def test_default_threads_fit_a_cpuset(under_quota, notices, cores, cpus, variables, threads):
    under_quota(cores, cpus, **variables)
    placement.fit_threads_to_quota()
    assert torch.get_num_threads() == threads and not notices()


def test_a_script_keeps_the_threads_that_it_has_set_and_is_told(under_quota, notices):
    under_quota(4)
    torch.set_num_threads(8)
    placement.fit_threads_to_quota()
    assert torch.get_num_threads() == 8 and not quota.may_spin(8)
    (told,) = notices()
    assert "4 cores" in told and "OMP_WAIT_POLICY=PASSIVE" in told
