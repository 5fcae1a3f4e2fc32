"""What a report leads with: whether the run fits, its speed, and the time of an epoch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorapass.analysis.evaluator import PlanEvaluator
from lorapass.costs.estimate import Estimate
from lorapass.costs.free_memory import format_size, free_memory, stated_memory
from lorapass.utils.text import count_of, printable_line

UNMEASURED = "GPU figures are unmeasured: they follow from the maker's peak rates, not from a run."
_ASSUMED_ROWS = 1000


@dataclass(frozen=True)
class Outlook:
    """A run's prospects within the memory that it has.

    `estimate` is the report's, of the longest batch, and `step_seconds` is for one of
    `usual_shape`. If that estimate had no limit, `limited` is the same step within the memory that
    is free now; it only decides the verdict. `rows` are those of the data, if they are known.
    """

    estimate: Estimate
    limited: Estimate
    usual_shape: tuple[int, int]
    step_seconds: float
    rows: int | None
    has_tokens: bool
    omissions: Sequence[str]

    @classmethod
    def of(
        cls,
        evaluator: PlanEvaluator,
        estimate: Estimate,
        batch_shape: tuple[int, int],
        data_shape: tuple[int, int] | None,
    ) -> "Outlook":
        """The outlook for the evaluator's plan, whose `estimate` at `batch_shape` is given."""
        plan, limited = evaluator.plan, estimate
        if estimate.memory is None:
            limits = (stated_memory(), free_memory(plan.world_size))
            memory = min((max(each, 1) for each in limits if each is not None), default=None)
            limited = evaluator.estimate(plan, batch_shape, memory)
        traced, (rows, tokens) = evaluator.dry_compilation(plan), data_shape or (None, None)
        shape = traced.costed_shape((batch_shape[0], tokens or batch_shape[1]))
        usual = estimate if tokens is None else evaluator.estimate(plan, shape, estimate.memory)
        omissions = evaluator.omissions(plan)
        return cls(estimate, limited, shape, usual.step_seconds, rows, traced.has_tokens, omissions)

    @property
    def fits(self) -> bool | None:
        """None if the machine does not tell its free memory."""
        memory = self.limited.memory
        return None if memory is None else self.limited.fullest.peak_bytes <= memory

    @property
    def must_recompute(self) -> bool:
        """Whether it fits only by recomputing more than the report's figures allow for."""
        memory = self.limited.memory or math.inf
        return self.limited.fullest.peak_bytes <= memory < self.estimate.fullest.peak_bytes

    @property
    def tokens_per_s(self) -> float:
        return math.prod(self.usual_shape) / self.step_seconds

    @property
    def epoch_steps(self) -> int:
        return math.ceil((self.rows or _ASSUMED_ROWS) / self.usual_shape[0])

    @property
    def epoch_seconds(self) -> float:
        """For the data's rows, or else for 1,000."""
        return self.epoch_steps * self.step_seconds

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "must_recompute": self.must_recompute,
            "tokens_per_s": self.tokens_per_s,
            "epoch_rows": self.rows or _ASSUMED_ROWS,
            "epoch_seconds": self.epoch_seconds,
            "unmeasured_gpu": self.estimate.device.is_gpu,
            "omissions": list(self.omissions),
        }

    def __str__(self) -> str:
        device, seconds, speed = self.estimate.device, self.step_seconds, self.tokens_per_s
        lines = [
            f"fits:  {self._verdict()}",
            f"speed: {speed:,.{0 if speed > 10 else 2}f} "
            f"{'tokens' if self.has_tokens else 'rows'}/s, at "
            f"{seconds:,.{1 if seconds > 10 else 3}f} s for a step of "
            f"{describe_batch(self.usual_shape, self.has_tokens)}",
            f"epoch: {format_duration(self.epoch_seconds)} {self._epoch()}",
            f"Estimated for {device}." + f" {UNMEASURED}" * device.is_gpu,
            *map(printable_line, self.omissions),
        ]
        return "\n".join(lines)

    def _verdict(self) -> str:
        """Whether it fits. The peak that it names is the one in the report's tables."""
        rank, memory = self.estimate.fullest, self.limited.memory
        who = f"rank {rank.rank}" if len(self.estimate.ranks) > 1 else "a step"
        needs = f"{who} needs {format_size(rank.peak_bytes)}"
        if memory is None:
            return f"unknown without --memory: {needs}"
        is_free_memory, least = self.estimate.memory is None, self.limited.fullest.peak_bytes
        if not self.fits:
            even = "and even with recomputation " * (least < rank.peak_bytes)
            free = " that are free here" * is_free_memory
            return (
                f"no, it does not fit: {needs}, {even}{format_size(least - memory)} more than "
                f"the {format_size(memory)}{free}. `lorapass plan` looks for a plan that does"
            )
        if self.must_recompute:
            blocks = max(each.recomputed_blocks for each in self.limited.ranks)
            longer = self.limited.step_seconds / self.estimate.step_seconds - 1
            return (
                f"yes, by recomputing {count_of(blocks, 'block')}, which takes {longer:.0%} "
                f"longer. The figures here are without that: {needs}, and {format_size(memory)} "
                "are free"
            )
        # The free bytes are left out, so that the reports of a run that fits repeat exactly.
        limit = "the memory that is free here" if is_free_memory else format_size(memory)
        recomputing = f", recomputing {count_of(rank.recomputed_blocks, 'block')}"
        return f"yes, {needs} of {limit}" + recomputing * bool(rank.recomputed_blocks)

    def _epoch(self) -> str:
        if self.rows is None:
            return f"for every {_ASSUMED_ROWS:,} such rows; --data FILE counts yours"
        return f"for {count_of(self.rows, 'row')}, in {count_of(self.epoch_steps, 'step')}"


def describe_batch(batch_shape: tuple[int, int], has_tokens: bool) -> str:
    """A batch's shape in words, such as "4 x 512 tokens" or "4 rows"."""
    rows, tokens = batch_shape
    return f"{rows:,} x {tokens:,} tokens" if has_tokens else count_of(rows, "row")


def format_duration(seconds: float) -> str:
    """A time in the largest unit of which it has two, such as "3.5 min"."""
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds / size:,.{0 if seconds >= 10 * size else 1}f} {unit}"
