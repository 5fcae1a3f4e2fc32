"""The most that a step adds to one rank's memory, and how many blocks to recompute to bound it."""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorapass.config.plan import Plan
from lorapass.costs.liveness import Block
from lorapass.costs.schedule import Action
from lorapass.runtime.core.rules import FORWARD

# AdamW's two moments.
OPTIMIZER_COPIES = 2
# An all-reduce of many gradients holds them, their concatenation and the sums.
_COPIES_WHILE_SUMMING = 3
_MIB = 2**20
_GPU_SLACK, _GPU_CONTEXT_BYTES = 0.08, 768 * _MIB
# The rest covers errors of the estimate, and whatever else the process wants from its GPU.
_KEPT_SHARE_OF_SPARE = 0.5
_SHARED_MEMORY_BYTES = 8 * _MIB  # What a rank typically touches of a segment.
_THREAD_BYTES = 8 * _MIB  # The native kernel's scratch, on the path that needs the most.

# A block is known by its stage, and its number there.
BlockId = tuple[int, int]


class Overhead(NamedTuple):
    """What a process holds on a CPU beside its tensors.

    glibc leaves holes between saved tensors, and cannot pack temporaries or a recomputed block's
    values. The first three are the multiples of each that it cannot use again.
    """

    holes_of_freed: float
    holes_of_temporaries: float
    holes_of_recomputed: float
    compiler_bytes: float
    bytes_per_traced_op: float


# From `python -m benchmarks.fit_memory`.
FITTED = Overhead(0.52, 1.84, 1.35, 69 * _MIB, 7_500)


class _Footprint(NamedTuple):
    """One micro-batch's bytes on a stage: between its passes, at each one's peak, and after."""

    kept: float
    forward: float
    backward: float
    lingering: float = 0
    freed: float = 0
    recomputes: bool = False


class StepMemory(NamedTuple):
    """The bytes that a step adds. `activations` is the peak beyond one set of gradients."""

    gradients: float
    optimizer: float
    activations: float
    buffers: float
    slack: float


@dataclass(frozen=True)
class RankLoad:
    """What one rank runs. `stages` has the blocks of all; `order` tells which are its own."""

    stages: Sequence[Sequence[Block]]
    order: Sequence[Action]
    trained: float
    has_replicas: bool
    on_gpu: bool

    @property
    def own_stages(self) -> list[int]:
        return sorted({action.stage for action in self.order})

    @property
    def decoded(self) -> float:
        """The bytes of all the weights that it could keep decoded."""
        return sum(block.decoded for stage in self.own_stages for block in self.stages[stage])

    def candidates(self) -> list[BlockId]:
        """The blocks that could be recomputed. The earliest keep their memory longest."""
        return [
            (stage, number)
            for stage in self.own_stages
            for number, block in enumerate(self.stages[stage])
            if block.can_recompute
        ]

    def least_to_recompute(self, budget: float) -> int:
        """The fewest candidates with which the step takes at most `budget`, or else all."""
        blocks = self.candidates()

        def fits(count: int) -> bool:
            return sum(self.memory(set(blocks[:count]))) <= budget

        return 0 if fits(0) else bisect.bisect_left(range(len(blocks)), True, key=fits)

    def memory(self, recomputed: Collection[BlockId]) -> StepMemory:
        """What a step takes if these blocks are recomputed."""
        count = 1 + max(action.microbatch for action in self.order)
        accumulates = count > 1 or len(self.own_stages) > 1
        footprints = {s: self._footprint(s, recomputed, accumulates) for s in self.own_stages}
        peak = _peak_in_flight(self.order, footprints) + (self.trained if accumulates else 0)
        if self.has_replicas:
            peak = max(peak, _COPIES_WHILE_SUMMING * self.trained)
        peak = max(peak, self.trained)
        # torch's schedules keep a buffer for what each micro-batch receives, in either direction.
        buffers = count * sum(
            sum(size for size, _ in crossing_after(self.stages, stage - 1))
            + sum(size for size, returns in crossing_after(self.stages, stage) if returns)
            for stage in self.own_stages
        )
        slack = (peak + buffers) * _GPU_SLACK if self.on_gpu else _holes(self.order, footprints)
        optimizer = OPTIMIZER_COPIES * self.trained
        return StepMemory(self.trained, optimizer, peak - self.trained, buffers, slack)

    def _footprint(
        self, stage: int, recomputed: Collection[BlockId], accumulates: bool
    ) -> _Footprint:
        blocks = self.stages[stage]
        summed = sum(block.summed for block in blocks)

        def new_gradients(block: Block) -> float:
            """The gradients that take new memory: if they accumulate, those yet to be summed."""
            return block.summed if accumulates else block.trained

        gradients = sum(map(new_gradients, blocks))
        kept = forward = freed = 0.0
        backward, drops_any = gradients + (_COPIES_WHILE_SUMMING - 1) * summed, False
        for region, drops in regions_of(blocks, stage, recomputed):
            inner = 0.0
            for block in region:
                forward = max(forward, kept + inner + block.forward_peak)
                again = block.forward_peak + region[-1].received if drops else 0
                backward = max(backward, kept + inner + max(block.backward_peak, again) + gradients)
                inner, gradients = inner + block.saved, gradients - new_gradients(block)
            kept += region[0].received if drops else inner
            freed += 0 if drops else sum(block.freed for block in region)
            drops_any |= drops
        shared = max((block.shared for block in blocks), default=0)
        held = shared if drops_any else max((block.shared_saved for block in blocks), default=0)
        sent = sum(size for size, _ in crossing_after(self.stages, stage))
        returned = sum(size for size, back in crossing_after(self.stages, stage - 1) if back)
        # torch's interleaved schedules wait for what they have sent only when the step ends.
        lingering = sent + returned if len(self.own_stages) > 1 else 0
        # A stage's input lies in the schedule's buffer, which is counted apart.
        buffered = min(blocks[0].received, kept) if stage and blocks else 0
        # The gradient of the micro-batch before may still be on its way during a forward.
        peaks = forward + shared + returned - buffered, backward + held + sent - buffered
        return _Footprint(kept + held + sent - buffered, *peaks, lingering, freed, drops_any)


def keepable_bytes(spare: float) -> float:
    """How much of the memory that a step leaves `spare` on a GPU may hold decoded weights."""
    return _KEPT_SHARE_OF_SPARE * max(spare, 0)


def standing_bytes(plan: Plan, traced_ops: int, on_gpu: bool, threads: int) -> tuple[int, int]:
    """The bytes that no batch changes: the transports' buffers, and the process's own."""
    if on_gpu:
        return 0, _GPU_CONTEXT_BYTES
    groups = 0 if plan.mc2 == "off" else (plan.tp > 1) + (plan.dp > 1)
    traced_ops += traced_ops // 2 * (plan.pp > 1)  # Stages are copies.
    own = FITTED.compiler_bytes + FITTED.bytes_per_traced_op * traced_ops + _THREAD_BYTES * threads
    return groups * _SHARED_MEMORY_BYTES, round(own)


def regions_of(
    blocks: Sequence[Block], stage: int, recomputed: Collection[BlockId]
) -> Iterator[tuple[list[Block], bool]]:
    """Runs of blocks, and whether each is recomputed. The plan's choice replaces the model's."""
    heeds_marks = not recomputed
    region: list[Block] = []
    for number, block in enumerate(blocks):
        region.append(block)
        is_marked = heeds_marks and block.mark is not None
        if not (is_marked and number + 1 < len(blocks) and blocks[number + 1].mark == block.mark):
            yield region, is_marked or (stage, number) in recomputed
            region = []


def crossing_after(stages: Sequence[Sequence[Block]], stage: int) -> Sequence[tuple[int, bool]]:
    """The bytes of each tensor that a stage sends on, and whether its gradient comes back."""
    if not 0 <= stage < len(stages) - 1:
        return ()
    return next((blocks[-1].sent for blocks in stages[stage::-1] if blocks), ())


def _peak_in_flight(order: Sequence[Action], footprints: Mapping[int, _Footprint]) -> float:
    held = peak = 0.0
    for action in order:
        kept, forward, backward, lingering, *_ = footprints[action.stage]
        if action.phase == FORWARD:
            peak, held = max(peak, held + forward), held + kept
        else:
            peak, held = max(peak, held - kept + backward), held - kept + lingering
    return peak


def _holes(order: Sequence[Action], footprints: Mapping[int, _Footprint]) -> float:
    """The freed bytes that the CPU's allocator cannot use again."""
    freed = {stage: _Footprint(each.freed, each.freed, 0) for stage, each in footprints.items()}
    among_temporaries = (
        max(each.forward - each.kept, each.backward - each.kept, 0)
        * (FITTED.holes_of_recomputed if each.recomputes else FITTED.holes_of_temporaries)
        for each in footprints.values()
    )
    return FITTED.holes_of_freed * _peak_in_flight(order, freed) + max(among_temporaries)


def stages_of_blocks(
    blocks: Sequence[Block], holders: Mapping[str, tuple[int, ...]], count: int
) -> list[list[Block]]:
    """Each stage's blocks. A shared weight is read in the first of its stages still to come."""
    stages: list[list[Block]] = [[] for _ in range(count)]
    stage = 0
    for block in blocks:
        for name in block.weights:
            stage = next((s for s in holders.get(name, ()) if s >= stage), stage)
        stages[stage if block is not blocks[-1] else count - 1].append(block)
    return stages
