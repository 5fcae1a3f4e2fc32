"""The order in which each rank of a pipeline runs its passes, as torch's schedules have it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lorapass.runtime.core.rules import BACKWARD, FORWARD


class Action(NamedTuple):
    """The forward or the backward pass of one micro-batch on one stage."""

    stage: int
    microbatch: int
    phase: str


class Slot(NamedTuple):
    """An action on the timeline, in seconds from the start of the step."""

    pp_rank: int
    stage: int
    microbatch: int
    phase: str
    start: float
    end: float


def order_of(schedule: str, rank: int, ranks: int, stages: int, count: int) -> list[Action]:
    """The actions of one pipeline rank in a step of `count` micro-batches."""
    own, rounds = list(range(rank, stages, ranks)), max(1, count // ranks)
    if len(own) > 1 and count % rounds:
        forwards = [Action(stage, number, FORWARD) for stage in own for number in range(count)]
        return [*forwards, *(each._replace(phase=BACKWARD) for each in reversed(forwards))]
    if len(own) > 1:
        size = count // rounds
        ahead = (len(own) - 1) * size + 2 * (ranks - 1 - rank)
    else:
        size = count
        ahead = count if schedule == "gpipe" and ranks > 1 else ranks - 1 - rank
        ahead = count if count < ranks else ahead

    def passes(stages: Sequence[int], phase: str) -> list[Action]:
        groups = (range(first, first + size) for first in range(0, count, size))
        return [Action(stage, n, phase) for group in groups for stage in stages for n in group]

    forwards, backwards = passes(own, FORWARD), passes(own[::-1], BACKWARD)
    pairs = list(zip(forwards[ahead:], backwards, strict=False))
    return [*forwards[:ahead], *(each for pair in pairs for each in pair), *backwards[len(pairs) :]]


def timeline_of(
    orders: Sequence[Sequence[Action]],
    duration: Callable[[Action], float],
    sending: Callable[[int, str], float],
) -> list[Slot]:
    """When each action runs: once its rank is free, and its input has come.

    `sending` gives the seconds that a stage's result takes to travel, in a phase.
    """
    last = max(action.stage for order in orders for action in order)
    queues, free = [deque(order) for order in orders], [0.0] * len(orders)
    arrivals: dict[Action, float] = {}
    slots: list[Slot] = []
    while any(queues):
        done = len(slots)
        for rank, queue in enumerate(queues):
            while queue:
                stage, number, phase = action = queue[0]
                source = Action(stage + (-1 if phase == FORWARD else 1), number, phase)
                if 0 <= source.stage <= last and source not in arrivals:
                    break
                start = max(free[rank], arrivals.get(source, 0.0))
                free[rank] = start + duration(queue.popleft())
                arrivals[action] = free[rank] + sending(stage, phase)
                slots.append(Slot(rank, stage, number, phase, start, free[rank]))
        assert len(slots) > done, "the ranks wait for each other"
    return sorted(slots, key=lambda slot: (slot.pp_rank, slot.start))
