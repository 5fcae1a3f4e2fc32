"""Tells, before any weight is loaded, if a run will not fit its memory, and at which row."""

import functools
import math
from typing import Any

import numpy as np
import torch

from lorapass.analysis.evaluator import PlanEvaluator
from lorapass.analysis.remedies import as_advice, breakdown, remedies
from lorapass.config.plan import Plan
from lorapass.costs.estimate import microbatch_rows
from lorapass.costs.free_memory import format_size, free_memory, ranks_on_this_host, stated_memory
from lorapass.costs.hardware import Hardware
from lorapass.data.examples import Examples
from lorapass.data.locations import RowLocation
from lorapass.errors import ModelError, PlanError, RunError
from lorapass.notices import notice
from lorapass.pretrained import Pretrained
from lorapass.pretrained.processor import skeleton_of
from lorapass.training.inputs import RunInputs
from lorapass.training.settings import TrainingSettings
from lorapass.utils.text import first_line

# Memory is the same on any of them.
_ANY_GPU = Hardware(gpu="h100")
_OVERHEAD_BYTES = 2**30
_LONG_ROW = 1024  # tokens
# Weights fit easily if they take no more of the memory than this.
_EASY_SHARE = 0.25


def check_memory(
    inputs: RunInputs,
    settings: TrainingSettings,
    plan: Plan,
    device: torch.device,
    is_quant_chosen: bool = True,
) -> None:
    """Estimate the memory of a batch with the longest row. Hosts are taken to be alike.

    A long row that will not fit is refused, as it would end the run at any step. With
    `--max-length` the user has chosen the length, and gets only a notice. Where nobody has chosen
    to quantize and there is ample room, a notice says that the run could do without.
    """
    has_images = inputs.processor is not None
    if has_images:
        notice("the check of memory counts the vision tower's weights, but not its activations")
    budget = _MemoryBudget(Pretrained(inputs.repository), plan, device, has_images)
    location, shape = _longest_batch(inputs.examples, settings)
    if shortage := budget.shortage(shape, _unpadded(inputs.examples, settings, plan, shape)):
        if settings.max_length is None and shape[1] > _LONG_ROW:
            raise RunError(
                f"{location} is too long for the memory: {shortage} To try all the same, pass "
                f"--max-length {shape[1]}."
            )
        notice(f"this run will probably not fit in memory at {location}, its longest: {shortage}")
        return
    if not is_quant_chosen and (size := budget.spare_for_unquantized()):
        notice(
            f"the base is quantized to {plan.quant}, which costs some accuracy. Its own weights, "
            f"{format_size(size)}, fit easily here: --quant none trains on those"
        )
    if inputs.held_out is not None:
        location, held_out_shape = _longest_batch(inputs.held_out, settings)
        if held_out_shape[1] > shape[1] and (shortage := budget.shortage(held_out_shape)):
            notice(
                f"evaluation may not fit in memory at {location}, as training would not: {shortage}"
            )


def _longest_batch(
    examples: Examples, settings: TrainingSettings
) -> tuple[RowLocation, tuple[int, int]]:
    length = int(np.diff(examples.bounds).max()) + (settings.max_new_tokens or 0)
    rows = min(settings.batch_size, examples.count) * (
        settings.generations or examples.rows_per_example
    )
    return examples.longest_location, (rows, min(length, settings.max_length or length))


def _unpadded(
    examples: Examples, settings: TrainingSettings, plan: Plan, shape: tuple[int, int]
) -> float:
    """The share of a micro-batch of that shape that the longest rows fill."""
    if settings.generations:  # Its rows may all have the longest prompt.
        return 1
    return min(longest_tokens(examples, shape[0], plan) / shape[1], 1)


def longest_tokens(examples: Examples, batch_rows: int, plan: Plan) -> float:
    """The mean length in a micro-batch of the longest rows. Padding takes next to no memory."""
    rows = microbatch_rows(batch_rows, plan, 0)[0]
    return float(np.sort(np.diff(examples.bounds))[-rows:].mean())


class _MemoryBudget:
    """The memory of a rank, and what a plan needs of it."""

    def __init__(
        self, pretrained: Pretrained, plan: Plan, device: torch.device, has_images: bool
    ) -> None:
        self._has_images = has_images
        self._pretrained, self._plan, self._on_gpu = pretrained, plan, device.type == "cuda"
        ranks = ranks_on_this_host(plan.world_size)
        free = torch.cuda.mem_get_info(device)[0] if self._on_gpu else free_memory(ranks)
        self._memory = min((n for n in (free, stated_memory()) if n is not None), default=None)
        self._peak_bytes = 0  # of the last estimate

    def shortage(self, batch_shape: tuple[int, int], unpadded: float = 1) -> str | None:
        """Sentences on what such a batch needs and what would help, unless it fits."""
        try:
            if self._memory is None:
                return None
            return self._estimated(batch_shape, unpadded, self._memory)
        except (ModelError, PlanError):
            return None  # Loading refuses the same, on every rank.
        except Exception as error:
            notice(
                "the run goes on without a check that it fits in memory, as the estimate failed: "
                f"{first_line(error)}"
            )
            return None

    def spare_for_unquantized(self) -> int | None:
        """The bytes of the base's unquantized weights, if it has such and they fit easily."""
        if self._memory is None or self._pretrained.is_packed:
            return None
        size = sum(parameter.nbytes for parameter in self._skeleton.parameters())
        own = size / (self._plan.tp * self._plan.pp)
        room = min(_EASY_SHARE * self._memory, self._memory - self._peak_bytes)
        return size if own <= room else None

    @functools.cached_property
    def _skeleton(self) -> Any:
        return skeleton_of(self._pretrained, self._has_images)

    def _estimated(self, batch_shape: tuple[int, int], unpadded: float, memory: int) -> str | None:
        """The shortage by estimate. That takes a short trace, which a small run is spared."""
        model = self._skeleton
        if _upper_bound_bytes(model, self._plan, batch_shape) <= memory:
            return None
        evaluator = PlanEvaluator(
            self._pretrained.repository.pinned_name,
            self._plan,
            hardware=_ANY_GPU if self._on_gpu else None,
            unpadded=unpadded,
            images=self._has_images or None,
        )
        rank = evaluator.estimate(evaluator.plan, batch_shape, memory).fullest
        self._peak_bytes = rank.peak_bytes
        if rank.peak_bytes <= memory:
            return None
        rows, tokens = batch_shape
        return (
            f"{rows} x {tokens} tokens need about {breakdown(rank)}, and each rank has "
            f"{format_size(memory)}. {as_advice(remedies(evaluator, batch_shape, memory))}"
        )


def _upper_bound_bytes(model: Any, plan: Plan, batch_shape: tuple[int, int]) -> float:
    """Far more memory than the run needs.

    It is as if all were in fp32 on one rank, and each linear's input and result were kept 3 times.
    """
    rows, tokens = batch_shape
    in_flight = rows if plan.pp > 1 else microbatch_rows(rows, plan, 0)[0]
    shapes = [parameter.shape for parameter in model.parameters()]
    weights = sum(map(math.prod, shapes)) * (4 if plan.train_modules else 1)
    features = sum(math.prod(s[:-2]) * sum(s[-2:]) for s in shapes if len(s) > 1)
    adapters = 8 * features * max([plan.rank, *plan.rank_pattern.values()])
    config = model.config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
    heads = math.prod(count if isinstance(count, int) else 64 for count in counts)
    activations = in_flight * tokens * 3 * (features + heads * tokens)
    return 4 * (weights + adapters + activations) + _OVERHEAD_BYTES
