"""One torchrun job on two hosts, which are network namespaces joined by a virtual cable."""

import contextlib
import os
import shutil
import subprocess

import psutil
import pytest

from tests.cli.runs import (
    DEADLINE,
    TORCHRUN,
    checkpoints_of,
    is_gone,
    started,
    steps_in,
    wait_until,
)

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"lorapass-test-{os.getpid()}-{host}" for host in range(2)]
    if not shutil.which("ip"):
        pytest.skip("the ip command is missing")
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--pp 2 --microbatches 2", "--tp 2 --sp"])
def test_torchrun_restarts_a_job_on_two_hosts(
    exact_train, assert_curve_of_one_process, hosts, tmp_path, layout
):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    environment["LORAPASS_SHARED_MEMORY"] = "0"  # which two real hosts would not have
    run, log = tmp_path / "0", tmp_path / "0.log"
    with contextlib.ExitStack() as stack:
        agents = []
        for host, name in enumerate(hosts):
            command = ("ip", "netns", "exec", name, *TORCHRUN, "--log-dir", tmp_path / "logs")
            command += ("--nnodes", 2, "--node-rank", host, "--master-addr", ADDRESSES[0])
            command += ("--max-restarts", 1, "-m", "lorapass", *exact_train, *layout.split())
            command += ("--out", tmp_path / str(host), "--steps", 10**6)
            output = stack.enter_context((tmp_path / f"{host}.log").open("w"))
            agent = started(*command, "--save-every", 2, "--resume", stderr=output, env=environment)
            agents.append(stack.enter_context(agent))

        def has_ended():
            return any(agent.poll() is not None for agent in agents)

        wait_until(lambda: steps_in(run) >= 3, has_ended)
        [rank_0], [rank_1] = (psutil.Process(agent.pid).children() for agent in agents)
        rank_1.kill()
        wait_until(lambda: is_gone(rank_0))
        steps_before = steps_in(run)
        wait_until(lambda: steps_in(run) > steps_before, has_ended)
        agents[0].terminate()
        agents[0].wait(DEADLINE)
    assert "resuming after step" in log.read_text()
    assert checkpoints_of(run)[-1] == f"step-{steps_in(run):08d}"
    assert not (tmp_path / "1").exists()
    assert_curve_of_one_process(run)
