"""Ranks that meet again in the store of a launcher that has restarted them."""

import contextlib
import time

from torch.distributed import TCPStore

from lorapass import Plan
from lorapass.training.ranks import Ranks
from tests.cli.runs import forked, rank_environments, statuses_of


def meet(delay):
    time.sleep(delay)
    with Ranks(Plan(dp=2)) as ranks:
        assert ranks.gather(ranks.rank) == [0, 1]


def test_a_rank_that_comes_first_does_not_call_a_dead_ranks_address(tmp_path):
    store = TCPStore("127.0.0.1", 0, is_master=True)
    shared = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared["LORAPASS_TIMEOUT"] = "60"
    # gloo picks the caller of a pair by their addresses, so one restart could succeed by luck.
    for delays in [(0, 0), *[(0, 0.3), (0.3, 0)] * 3]:
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(
                    forked(meet, delay, log=tmp_path / "log", environment=own | shared)
                )
                for delay, own in zip(delays, rank_environments(2), strict=True)
            ]
            assert statuses_of(ranks) == [0, 0], (tmp_path / "log").read_text()
