"""lorapass as a contender on several ranks, in shared memory or across a throttled link."""

import dataclasses
import subprocess

from benchmarks.harness.measurement import LORAPASS, Contender
from lorapass import Plan


def contender(name: str, **settings: object) -> Contender:
    return dataclasses.replace(LORAPASS, name=name, plan=Plan(**settings))


def across_slow_link(plain: Contender, rate: str) -> Contender:
    """The ranks get a network namespace of their own, whose loopback is throttled."""
    throttle = f"tc qdisc add dev lo root tbf rate {rate} burst 256kb latency 200ms"
    script = f'ip link set lo up mtu 9000 && {throttle} && exec "$@"'
    return dataclasses.replace(
        plain,
        name=f"{plain.name}, {rate}/s link",
        environment={"LORAPASS_SHARED_MEMORY": "0", "GLOO_SOCKET_IFNAME": "lo"},
        wrapper=("unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"),
    )


def can_throttle() -> bool:
    command = [*across_slow_link(LORAPASS, "1gbit").wrapper, "true"]
    if has_failed := subprocess.run(command, check=False).returncode:
        print("No slow link: this machine does not allow unshare, ip and tc.")
    return not has_failed
