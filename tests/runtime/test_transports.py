"""Every transport against sums and concatenations done in one process, and their faults."""

import os
import random
import signal
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lorapass
from lorapass.errors import PeerError
from lorapass.notices import logger
from lorapass.runtime.core.spans import even_spans
from lorapass.runtime.transports import group
from lorapass.runtime.transports.interface import copying, gathered
from lorapass.runtime.transports.overlapped import Overlapped
from lorapass.runtime.transports.plain import Plain
from lorapass.runtime.transports.shared_memory import SharedMemory
from lorapass.runtime.transports.unfused import Unfused
from tests.support.models import quick_and_slow
from tests.support.ranks import run_ranks


def world():
    dist.init_process_group("gloo")
    return dist.group.WORLD


def check_random_collectives():
    everyone, draw = world(), random.Random(0)
    rank, size = everyone.rank(), everyone.size()
    # Buffers this small make most collectives take several rounds.
    shared = SharedMemory(everyone, buffer_bytes=256)
    transports = [shared, shared, Unfused(shared), Overlapped(everyone), Plain(everyone)]
    for case in range(120):
        rows, width = draw.choice([0, 1, 2, 5, 17, 64]), draw.choice([1, 3, 20, 64])
        generator = torch.Generator().manual_seed(case)
        terms = torch.randint(-99, 99, (size, rows, 2 * width), generator=generator).float()
        terms, spans, transport = terms[..., ::2], even_spans(rows, size), draw.choice(transports)
        kind = draw.choice(["gather", "scatter", "reduce"])
        if kind == "gather":
            whole = terms[0].to(draw.choice([torch.float32, torch.bfloat16]))
            found, expected = gathered(transport, whole[spans[rank]], spans), whole
        else:
            found = getattr(transport, kind)(copying(terms[rank]), spans, terms, width)
            expected = terms.sum(0)[spans[rank] if kind == "scatter" else slice(None)]
        assert torch.equal(found, expected), (case, kind, transport)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_collectives(ranks):
    run_ranks(ranks, check_random_collectives)


def describe_shared_file(folder):
    opened = group.Group(world(), "on")
    (mapping,) = (
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    )
    try:
        mode = stat.S_IMODE(Path("/proc/self/map_files", mapping.split()[0]).stat().st_mode)
    except PermissionError:
        mode = None
    return opened.link_of(torch.device("cpu")), list(folder.iterdir()), mode


def test_shared_memory_has_no_name_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAPASS_SHM_DIR", str(tmp_path))
    for link, files, mode in run_ranks(2, describe_shared_file, tmp_path):
        assert (link, files) == ("shared memory", [])
        assert mode in (0o600, None)


def sum_without_room():
    def no_room(*args):
        raise OSError(28, "No space left on device")

    os.posix_fallocate, messages = no_room, []
    logger.warning = lambda text, *args: messages.append(text % args)
    opened = group.Group(world(), "on")
    return opened.link_of(torch.device("cpu")), messages, opened.all_reduce(torch.ones(3)).tolist()


def test_too_little_shared_memory_falls_back_with_a_notice():
    for link, (message,), total in run_ranks(2, sum_without_room):
        assert (link, total) == ("gloo", [2, 2, 2])
        assert "no room for 32 MiB" in message


def lose_a_peer(fate, mc2):
    plan = lorapass.Plan(tp=2, mc2=mc2)
    layers = torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8)
    for layer in layers[::2]:
        torch.nn.init.ones_(layer.weight), torch.nn.init.ones_(layer.bias)
    model = lorapass.transform(torch.nn.Sequential(*layers), plan)
    with torch.compiler.set_stance("force_eager"):
        loss = model(torch.ones(3, 8)).sum()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), fate)
    with pytest.raises(PeerError) as caught:
        loss.backward()
    return str(caught.value)


@pytest.mark.parametrize("mc2", ["on", "off"])
def test_a_killed_rank_is_noticed_without_a_timeout(mc2):
    assert "has ended" in run_ranks(2, lose_a_peer, signal.SIGKILL, mc2, may_die=[1])[0]


@pytest.mark.parametrize("mc2", quick_and_slow(["on", "off"], ["on"]))
def test_a_hung_rank_is_noticed_after_the_timeout(mc2, monkeypatch):
    monkeypatch.setenv("LORAPASS_TIMEOUT", "6")
    assert "within 6 s" in run_ranks(2, lose_a_peer, signal.SIGSTOP, mc2, may_die=[1])[0]
