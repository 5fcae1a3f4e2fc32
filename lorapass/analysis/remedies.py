"""`settings_that_fit`: what would make a plan fit its memory, on the same ranks."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lorapass.analysis.evaluator import PlanEvaluator, checked_shape
from lorapass.config.plan import Plan
from lorapass.costs.estimate import RankCost
from lorapass.costs.free_memory import format_size, parse_size
from lorapass.costs.hardware import Hardware
from lorapass.errors import ModelError, PlanError
from lorapass.notices import own_notices
from lorapass.runtime.core.spans import ceil_div
from lorapass.runtime.quant.four_bit import FourBit
from lorapass.runtime.quant.registry import format_class
from lorapass.utils.revisions import at_revision

_MOST_MICROBATCHES = 256
_LEAST_LENGTH = 16
# A lower rank also saves some activations and buffers.
_RANK_SLACK = 1.25


@own_notices()
def settings_that_fit(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None,
    batch_shape: tuple[int, int],
    memory: int | str,
    hardware: Hardware | None = None,
    *,
    revision: str | None = None,
) -> list[dict[str, Any]]:
    """Changes, each enough by itself, that bring every rank within `memory`, on the same ranks.

    Keys are settings of the plan, or `max_length`. Those that leave the results alone come first.

    Args:
        model_or_name: A module, a Hugging Face name, or a folder with a `config.json`.
        plan: The plan that does not fit.
        batch_shape: The rows and tokens of a whole step.
        memory: Of each rank, in bytes or such as `"24GiB"`.
        hardware: The machine to estimate for. By default this one.
        revision: A branch, tag or commit of a model on the Hub.

    Example:
        lorapass.settings_that_fit(model, None, (8, 4096), "16GiB")  # [{"microbatches": 2}, ...]
    """
    evaluator = PlanEvaluator(at_revision(model_or_name, revision), plan, hardware=hardware)
    return remedies(evaluator, checked_shape(batch_shape), parse_size(memory))


def remedies(
    evaluator: PlanEvaluator, batch_shape: tuple[int, int], memory: int
) -> list[dict[str, Any]]:
    """The changes of `settings_that_fit`, for a model that is being evaluated already."""
    plan, (rows, tokens) = evaluator.plan, batch_shape

    def fits(changes: Mapping[str, Any], evaluator: PlanEvaluator = evaluator) -> bool:
        settings = {name: value for name, value in changes.items() if name != "max_length"}
        shape = rows, changes.get("max_length", tokens)
        estimate = evaluator.estimate(dataclasses.replace(plan, **settings), shape, memory)
        return estimate.fullest.peak_bytes <= memory

    counts = [n for n in microbatch_counts(ceil_div(rows, plan.dp)) if n > plan.microbatches]
    smaller = [{"microbatches": count} for count in counts]
    full = {} if plan.recompute == "full" else {"recompute": "full"}
    split = {"sp": True} if plan.tp > 1 and not plan.sp else {}
    ways: list[list[dict[str, Any]]] = [smaller, [split], [full]]
    found = [first for way in ways if (first := next((c for c in way if c and fits(c)), None))]
    steps: list[dict[str, Any]] = [{**split, **full, **each} for each in ({}, *smaller)]
    found = found or [changes for changes in steps if changes and fits(changes)][:1]
    if found:
        return found
    if not evaluator.comes_packed and not issubclass(format_class(plan.quant), FourBit):
        with contextlib.suppress(PlanError, ModelError):
            packed = evaluator.with_settings(quant="nf4")
            quantized = [{**each, "quant": "nf4"} for each in ({}, *steps)]
            found += [changes for changes in quantized if fits(changes, packed)][:1]
    leanest = dataclasses.replace(plan, **steps[-1])
    least = evaluator.estimate(leanest, batch_shape, memory).fullest
    if _trained_bytes(least) > least.activation_bytes:
        rank = rank_that_fits(evaluator, leanest, batch_shape, memory)
        found += [{**steps[-1], "rank": rank}] if rank else []
    lengths = _powers_of_two_below(tokens)
    shorter = ({**steps[-1], "max_length": n} for n in lengths if n >= _LEAST_LENGTH)
    return found + list(itertools.islice(filter(fits, shorter), 1))


def as_advice(changes: Sequence[Mapping[str, Any]]) -> str:
    """Such changes as a sentence of command-line flags."""

    def flag(name: str, value: Any) -> str:
        return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")

    if not changes:
        return "No setting would fit it on these ranks: `lorapass plan` tries other layouts."
    ways = (" ".join(itertools.starmap(flag, each.items())) for each in changes)
    return f"It should fit with {', or with '.join(ways)}."


def breakdown(rank: RankCost) -> str:
    """A rank's peak and its parts, in words."""
    parts = {
        "weights": rank.weight_bytes,
        "adapter with gradients and optimizer": _trained_bytes(rank),
        "activations": rank.activation_bytes,
        "the rest": rank.buffer_bytes + rank.overhead_bytes,
    }
    listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
    return f"{format_size(rank.peak_bytes)} on rank {rank.rank} ({listed})"


def microbatch_counts(rows: int) -> list[int]:
    """The numbers of micro-batches to try: each about halves the rows in one."""
    sizes = {ceil_div(rows, 2**halvings) for halvings in range(rows.bit_length() + 1)}
    sizes |= {size for size in (2, 3, 4) if rows % size == 0}
    counts = {min(ceil_div(rows, size), _MOST_MICROBATCHES) for size in sizes}
    return sorted(counts)


def rank_that_fits(
    evaluator: PlanEvaluator, plan: Plan, batch_shape: tuple[int, int], memory: int
) -> int | None:
    """The highest power of two that fits as the adapter's rank, if a smaller adapter is enough."""
    fullest = evaluator.estimate(plan, batch_shape, memory).fullest
    for rank in _powers_of_two_below(plan.rank):
        # Each try takes a trace, so first ask whether the adapter can give up so much.
        spared = _trained_bytes(fullest) * (1 - rank / plan.rank)
        if fullest.peak_bytes - spared <= memory * _RANK_SLACK:
            lower = dataclasses.replace(plan, rank=rank)
            estimate = evaluator.with_settings(rank=rank).estimate(lower, batch_shape, memory)
            if estimate.fullest.peak_bytes <= memory:
                return rank
    return None


def _powers_of_two_below(number: int) -> list[int]:
    return [2**power for power in reversed(range((number - 1).bit_length()))]


def _trained_bytes(rank: RankCost) -> int:
    return rank.adapter_bytes + rank.gradient_bytes + rank.optimizer_bytes
