"""What the ranks of a run tell each other between steps. With one rank, nothing is sent."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from lorapass.config.plan import Plan
from lorapass.distributed import launch_env
from lorapass.errors import LorapassError
from lorapass.notices import logger, notice

Value = TypeVar("Value")


class _NoticeCollector(logging.Handler):
    """Keeps this rank's notices, for rank 0 to show."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage().removeprefix("lorapass: "))


class Ranks:
    """The processes of a run. Every method is collective.

    While entered, it collects this rank's notices.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.rank, self.count = 0, 1
        self._notices = _NoticeCollector()
        self._shown: set[str] = set()

    def __enter__(self) -> Self:
        if launch_env.is_launched():
            logger.addHandler(self._notices)

            from lorapass.distributed.mesh import join

            join(self._plan)
            self.rank, self.count = launch_env.rank(), self._plan.world_size
        return self

    def __exit__(self, *exception: object) -> None:
        logger.removeHandler(self._notices)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does `work`. Every rank gets its result, or raises its refusal."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except LorapassError as error:
                outcome[1] = error
        with self._talking() as dist:
            dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with self._talking() as dist:
                dist.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """Each rank's value on rank 0, and nothing on the others."""
        values = [value] * self.count if self.is_first else None
        if self.count > 1:
            with self._talking() as dist:
                dist.gather_object(value, values, dst=0)
        return values or []

    def largest(self, number: int) -> int:
        """The maximum of each rank's number."""
        if self.count == 1:
            return number
        import torch

        numbers = torch.tensor([number])
        with self._talking() as dist:
            dist.all_reduce(numbers, dist.ReduceOp.MAX)
        return int(numbers)

    def relay_notices(self) -> None:
        """Rank 0 gives the notices that only other ranks had, such as a host's missing kernel."""
        if not self.largest(len(self._notices.messages)):
            return
        for rank, messages in enumerate(self.gather_on_first(list(self._notices.messages))):
            for message in messages:
                if rank and message not in self._shown:
                    notice(f"rank {rank}: {message}")
                self._shown.add(message)
        self._notices.messages.clear()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Any]:
        import torch.distributed as dist

        from lorapass.runtime.transports.failures import explaining_lost_ranks

        with explaining_lost_ranks():
            yield dist
