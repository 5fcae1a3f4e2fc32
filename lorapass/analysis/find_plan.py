"""`find_plan`: the quickest layout that fits, by the cost model."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from lorapass.analysis.evaluator import DEFAULT_BATCH_SHAPE, PlanEvaluator, checked_shape
from lorapass.analysis.outlook import UNMEASURED, describe_batch
from lorapass.analysis.remedies import breakdown, microbatch_counts, rank_that_fits
from lorapass.capture.example_inputs import Example
from lorapass.config.plan import MAX_COUNT, Plan, check_setting_names
from lorapass.config.plan_file import plan_to_toml
from lorapass.costs.estimate import Estimate
from lorapass.costs.free_memory import format_size, free_memory, parse_size, stated_memory
from lorapass.costs.hardware import GPUS_PER_HOST, Hardware
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice, own_notices
from lorapass.runtime.core.spans import ceil_div
from lorapass.utils.revisions import at_revision

SEARCHED = ("tp", "sp", "pp", "dp", "microbatches", "schedule", "recompute")
_RUNNERS_UP = 5
# Of plans this close in speed, the one that needs less memory wins.
_TIE = 1.01


class Candidate(NamedTuple):
    """A plan that the search has tried, with its estimate."""

    plan: Plan
    estimate: Estimate

    @property
    def peak_bytes(self) -> int:
        return self.estimate.fullest.peak_bytes

    def __str__(self) -> str:
        seconds, peak = self.estimate.step_seconds, format_size(self.peak_bytes)
        return f"{_layout(self.plan)}: {seconds:.3g} s a step, {peak} at the peak"


@dataclass(frozen=True, repr=False)
class PlanChoice:
    """What `find_plan` returns. It prints as a plan file. `fitting` is sorted, the best first."""

    fitting: Sequence[Candidate]
    tried: int
    batch_shape: tuple[int, int]
    memory: int
    has_tokens: bool = True

    @property
    def plan(self) -> Plan:
        """The best plan."""
        return self.fitting[0].plan

    @property
    def runners_up(self) -> list[Candidate]:
        """The best of each other way to divide the ranks, then the rest."""
        best: dict[tuple[Any, ...], Candidate] = {}
        for each in self.fitting:
            best.setdefault((each.plan.tp, each.plan.sp, each.plan.pp), each)
        plans = {each.plan for each in best.values()}
        others = [*best.values(), *(each for each in self.fitting if each.plan not in plans)]
        return sorted(others[1 : 1 + _RUNNERS_UP], key=lambda each: each.estimate.step_seconds)

    def __str__(self) -> str:
        batch, best = describe_batch(self.batch_shape, self.has_tokens), self.fitting[0]
        comments = [
            f"Estimates for {batch} on {best.estimate.device}.",
            *[UNMEASURED] * best.estimate.device.is_gpu,
            f"{len(self.fitting)} of {self.tried} plans fit {format_size(self.memory)} a rank.",
            f"Best: {best}",
            *(f"Runner-up: {each}" for each in self.runners_up),
        ]
        return "".join(f"# {line}\n" for line in comments) + plan_to_toml(self.plan)

    __repr__ = __str__


@own_notices()
def find_plan(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    ranks: int,
    revision: str | None = None,
    memory: int | str | None = None,
    batch_shape: tuple[int, int] = DEFAULT_BATCH_SHAPE,
    hardware: Hardware | None = None,
    fixed: Collection[str] = (),
    example: Example | None = None,
    images: bool | None = None,
) -> PlanChoice:
    """The quickest plan for exactly `ranks` ranks, each with `memory`. Raises if none fits.

    Args:
        model_or_name: A module, a Hugging Face name, or a folder with a `config.json`.
        plan: Gives the settings that are not searched, such as the rank and the format.
        ranks: The number of processes or GPUs.
        revision: A branch, tag or commit of a model on the Hub.
        memory: Of each rank, such as `"24GiB"`. By default a named GPU's, or a share of what is
            free here.
        batch_shape: The rows and tokens of a whole step.
        hardware: The machine to plan for. By default this one.
        fixed: Those of `SEARCHED` that keep their value in `plan`.
        example: The arguments of one small call, where lorapass cannot guess them.
        images: As for `inspect`. With True, no pipeline is tried.

    Example:
        plan = lorapass.find_plan(model, ranks=8, hardware=Hardware(gpu="h100")).plan
    """
    if type(ranks) is not int or not 1 <= ranks <= MAX_COUNT:
        raise PlanError(f"ranks={ranks!r} is invalid: it must be from 1 to {MAX_COUNT}")
    check_setting_names(fixed)
    batch_shape, limit = checked_shape(batch_shape), None if memory is None else parse_size(memory)
    model_or_name = at_revision(model_or_name, revision)
    evaluator = PlanEvaluator(model_or_name, plan, example, hardware, images=images)
    limit = limit or evaluator.hardware.device(evaluator.plan).memory or stated_memory()
    if (limit := limit or free_memory(ranks)) is None:
        raise PlanError("this machine does not tell its free memory: state the memory of a rank")
    tried = _Search(evaluator, ranks, batch_shape, limit, fixed).candidates()
    fitting = [each for each in tried if each.peak_bytes <= limit]
    if not fitting:
        least = min(tried, key=lambda each: each.peak_bytes)
        rank = rank_that_fits(evaluator, least.plan, batch_shape, limit)
        raise PlanError(_shortage(least, limit, ranks, rank, evaluator.comes_packed))
    quickest = min(each.estimate.step_seconds for each in fitting)
    fitting.sort(key=lambda c: (max(c.estimate.step_seconds, _TIE * quickest), c.peak_bytes))
    traced = evaluator.dry_compilation(fitting[0].plan)
    for omission in evaluator.omissions(fitting[0].plan):
        notice(f"this plan may not fit. {omission}")
    return PlanChoice(
        fitting, len(tried), traced.costed_shape(batch_shape), limit, traced.has_tokens
    )


class _Search:
    """The plans to try for a number of ranks."""

    def __init__(
        self,
        evaluator: PlanEvaluator,
        ranks: int,
        batch_shape: tuple[int, int],
        memory: int,
        fixed: Collection[str],
    ) -> None:
        self._evaluator, self._ranks = evaluator, ranks
        self._shape, self._memory = batch_shape, memory
        self._fixed = {*fixed, *(("pp", "schedule") if evaluator.plan.cuts else ())}

    def candidates(self) -> list[Candidate]:
        """The plans tried. Idle replicas and tp across hosts are tried only if nothing fits."""
        layouts, (rows, _) = list(self._layouts()), self._shape
        if not layouts:
            given = (
                f"{n}={getattr(self._evaluator.plan, n)}" for n in SEARCHED if n in self._fixed
            )
            raise PlanError(f"tp x pp x dp must be {self._ranks}, which {', '.join(given)} forbids")
        found: list[Candidate] = []
        refusals: list[Exception] = []
        for is_odd in (False, True):
            for plan in layouts:
                if is_odd != (plan.tp > GPUS_PER_HOST or plan.dp > rows):
                    continue
                try:
                    found += self._variants(plan)
                except (PlanError, ModelError) as error:
                    refusals.append(error)
            if any(each.peak_bytes <= self._memory for each in found):
                break
        if not found:
            raise refusals[0]
        return found

    def _options(self, name: str, values: Sequence[Any]) -> Sequence[Any]:
        return [getattr(self._evaluator.plan, name)] if name in self._fixed else values

    def _layouts(self) -> Iterator[Plan]:
        divisors = [n for n in range(1, self._ranks + 1) if self._ranks % n == 0]
        narrow = [n for n in divisors if n <= 2 * GPUS_PER_HOST]
        for tp, pp in itertools.product(self._options("tp", narrow), self._options("pp", divisors)):
            dp, rest = divmod(self._ranks, tp * pp)
            if rest or dp not in self._options("dp", [dp]):
                continue
            splits = self._options("sp", [False, True] if tp > 1 else [False])
            schedules = self._options("schedule", ["1f1b", "interleaved"] if pp > 1 else ["1f1b"])
            for sp, schedule in itertools.product(splits, schedules):
                layout = {"tp": tp, "sp": sp, "pp": pp, "dp": dp, "schedule": schedule}
                yield dataclasses.replace(self._evaluator.plan, **layout)

    def _variants(self, layout: Plan) -> Iterator[Candidate]:
        """The layout with each number of micro-batches, recomputing only where it must."""
        plain = dataclasses.replace(layout, pp=1, dp=1, microbatches=1, cuts=())
        if not self._evaluator.dry_compilation(plain).is_one_graph and layout.pp > 1:
            raise PlanError("pp needs the model as one graph")
        own_rows = ceil_div(self._shape[0], layout.dp)
        for count in self._options("microbatches", microbatch_counts(own_rows)):
            for recompute in self._options("recompute", ["none", "full"]):
                plan = dataclasses.replace(layout, microbatches=count, recompute=recompute)
                found = Candidate(plan, self._evaluator.estimate(plan, self._shape, self._memory))
                yield found
                if found.peak_bytes <= self._memory:
                    break


def _layout(plan: Plan) -> str:
    shown = (n for n in SEARCHED if (n != "sp" or plan.tp > 1) and (n != "schedule" or plan.pp > 1))
    return " ".join(f"{name}={str(getattr(plan, name)).lower()}" for name in shown)


def _shortage(
    least: Candidate, memory: int, ranks: int, lower_rank: int | None, comes_packed: bool
) -> str:
    rank = least.estimate.fullest
    is_fixed = rank.peak_bytes - rank.activation_bytes > memory
    return (
        f"no plan fits {format_size(memory)} on each of {ranks} rank{'s' * (ranks > 1)}: memory is "
        f"short by {format_size(rank.peak_bytes - memory)}. The smallest, {_layout(least.plan)}, "
        f"needs {breakdown(rank)}. "
        + (f"It fits with a lower rank: --rank {lower_rank}. Or use" if lower_rank else "Use")
        + " more memory or more ranks"
        + ", or fewer --train-modules" * bool(least.plan.train_modules)
        + ", or quantize the weights" * (least.plan.quant == "none" and not comes_packed)
        + ("." if is_fixed else ", or shorter rows.")
    )
