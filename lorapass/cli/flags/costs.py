"""The flags that say what an estimate is for: the batch, the hardware and the memory."""

import functools
from collections.abc import Callable
from typing import Any

import click

import lorapass
from lorapass.cli.flags.counts import COUNT
from lorapass.costs.free_memory import parse_size

Command = Callable[..., None]

_OPTIONS = (
    click.option(
        "--batch-size",
        type=COUNT,
        default=4,
        show_default=True,
        metavar="N",
        help="Rows in a step.",
    ),
    click.option(
        "--max-length",
        type=COUNT,
        default=512,
        show_default=True,
        metavar="TOKENS",
        help="Tokens of a row.",
    ),
    click.option("--images", is_flag=True, help="The rows have images: count the vision tower."),
    click.option("--memory", metavar="SIZE", help="Of each rank, such as 24GiB."),
    click.option("--gpu", metavar="NAME", help="Such as t4, h100 or rtx5090.  [default: this CPU]"),
    click.option(
        "--link", metavar="NAME", help="Between a host's ranks, such as nvlink4 or pcie4."
    ),
    click.option("--network", metavar="NAME", help="Between hosts of 8 GPUs, such as ib400."),
    click.option("--measure", is_flag=True, help="Time this CPU, rather than assume 3 GHz."),
)


def with_cost_flags(command: Command) -> Command:
    """The command receives them as `costs`: keyword arguments for `inspect` or `find_plan`."""

    @functools.wraps(command)
    def run(batch_size: int, max_length: int, memory: str | None, **others: Any) -> None:
        limit = None if memory is None else parse_size(memory, "--memory")
        hardware = lorapass.Hardware(*map(others.pop, ("gpu", "link", "network", "measure")))
        costs = {"batch_shape": (batch_size, max_length), "memory": limit, "hardware": hardware}
        costs["images"] = others.pop("images") or None
        command(costs=costs, **others)

    for option in reversed(_OPTIONS):
        option(run)
    return run
