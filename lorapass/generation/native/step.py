"""A captured step, laid out in the rows of an arena and scheduled."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.generation.capturing.step import CapturedStep, Part
from lorapass.generation.native.lowering import Operation, Routine, lower
from lorapass.generation.native.python_ops import InRows, PythonOp, widened
from lorapass.generation.native.slots import LINE_BYTES, Given, Returned, Temporary, lay_out
from lorapass.generation.sources import Carried, Input, Source, State
from lorapass.notices import notice
from lorapass.runtime.kernels.cpu.decoding import GROUP_SIZE, Place, in_memory

# A linear with fewer weights takes no time either way.
_NOTICEABLE_WEIGHTS = 2**16


class PythonCall(NamedTuple):
    """An op in Python, and the number of the part that it is in."""

    op: PythonOp
    part: int


# Each tensor has stretches of instructions, for one native call.
Schedule = list[Tensor | PythonCall]


class NativeStep:
    """A lowered step, which all generations of a model share. It holds no address of a tensor.

    A row has the inputs and the states, then the values that pass between layers, the temporaries
    of whichever routine is running, and last the logits.

    Attributes:
        addresses: For each part, its slots' offsets in a row. None for a slot outside the arena.
        body_bytes: The bytes of a row without the logits.
    """

    def __init__(self, captured: CapturedStep, kernel: str) -> None:
        self.captured, self.kernel = captured, kernel
        by_program: dict[int, Routine] = {}
        for program, sources, _ in captured.parts:
            if id(program) not in by_program:
                by_program[id(program)] = lower(program, sources)
        self.routines = [by_program[id(part.program)] for part in captured.parts]
        distinct = list(by_program.values())
        self.scratch = max(each.widest for each in distinct), max(each.ranks for each in distinct)
        self._code = {id(each): _Code(each) for each in distinct}
        self._lay_out(distinct)
        self.first_slots = [0, *itertools.accumulate(map(len, self.addresses))]
        self.schedule = functools.cache(self._schedule)
        _tell_of_slow_linears(distinct)

    @property
    def takes_prompts(self) -> bool:
        """Whether the tokens of one sequence can be its rows, and are then fast."""
        captured = self.captured
        has_experts = any(each.has_experts for each in self.routines)
        return bool(captured.cached) and not (
            captured.states or captured.reads_length or has_experts
        )

    def view(self, source: Source, arena: Tensor) -> Tensor:
        """An input, a state or the logits in an arena, with its rows as the first dim."""
        type = self.captured.types[source]
        example = torch.empty(type.shape[1:], dtype=widened(type.dtype), device="meta")
        return InRows(Place(0), example).view(arena, [self._offsets[source]])

    def _lay_out(self, routines: list[Routine]) -> None:
        captured, last = self.captured, len(self.captured.parts)

        def needed(source: Source, first: int, last: int) -> Temporary:
            type = captured.types[source]
            return Temporary(
                torch.Size(type.shape).numel() * widened(type.dtype).itemsize, first, last
            )

        lasting = [source for source in captured.types if isinstance(source, Input | State)]
        values: dict[Source, Temporary] = {source: needed(source, 0, last) for source in lasting}
        for at, (_, sources, results) in enumerate(captured.parts):
            values |= {result: needed(result, at, at) for result in results}
            for source in sources:
                if isinstance(source, Carried):
                    values[source].last = at
        logits = values.pop(captured.logits)
        offsets, frame = lay_out(list(values.values()))
        frames = {id(each): lay_out(_temporaries(each)) for each in routines}
        self.body_bytes = _spread(frame + max(size for _, size in frames.values()))
        self.row_bytes = _spread(self.body_bytes + logits.size)
        self._offsets = dict(zip(values, offsets, strict=True)) | {captured.logits: self.body_bytes}
        self.addresses = [
            self._addresses(part, routine, [frame + at for at in frames[id(routine)][0]])
            for part, routine in zip(captured.parts, self.routines, strict=True)
        ]

    def _addresses(self, part: Part, routine: Routine, temporaries: list[int]) -> list[Any]:
        offsets = iter(temporaries)

        def address(slot: Any) -> int | None:
            if isinstance(slot, Given):
                return self._offsets.get(part.sources[slot.number])
            if isinstance(slot, Returned):
                return self._offsets[part.results[slot.number]]
            return next(offsets) if isinstance(slot, Temporary) else None

        return [address(slot) for slot in routine.slots]

    def _schedule(self, has_many_rows: bool, body: bool = True, tail: bool = True) -> Schedule:
        """The calls of a step, whose body ends when the last layer's cache has been written."""
        operations = [
            (part, number, each)
            for part, routine in enumerate(self.routines)
            for number, each in enumerate(routine.operations)
        ]
        end = max((at + 1 for at, (*_, each) in enumerate(operations) if each.appends), default=0)
        calls: list[Any] = []
        for part, number, each in operations[0 if body else end : None if tail else end]:
            if each.python is not None and (has_many_rows or not each.instructions):
                calls.append(PythonCall(each.python, part))
                continue
            self._add_stretch(calls, part, number, each)
            if each.afterwards is not None:
                calls.append(PythonCall(each.afterwards, part))
        return [
            torch.tensor(each, device="cpu") if isinstance(each, list) else each for each in calls
        ]

    def _add_stretch(self, calls: list[Any], part: int, number: int, operation: Operation) -> None:
        if not (calls and isinstance(calls[-1], list)):
            calls.append([])
        stretches, first_slot = calls[-1], self.first_slots[part]
        if stretches and stretches[-1][2] == first_slot:
            stretches[-1][1] += len(operation.instructions)
        else:
            address = self._code[id(self.routines[part])].addresses[number]
            stretches.append([address, len(operation.instructions), first_slot])


class _Code:
    """A routine's instructions in memory, and where each operation's begin."""

    def __init__(self, routine: Routine) -> None:
        pieces = [each.instructions for each in routine.operations]
        self._bytes = in_memory(b"".join(pieces))
        self.addresses = list(
            itertools.accumulate(map(len, pieces), initial=self._bytes.data_ptr())
        )


def _temporaries(routine: Routine) -> list[Temporary]:
    return [slot for slot in routine.slots if isinstance(slot, Temporary)]


def _spread(size: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same sets of a cache."""
    return (size // LINE_BYTES + 1 | 1) * LINE_BYTES


def _tell_of_slow_linears(routines: list[Routine]) -> None:
    for op in (op for routine in routines for op in routine.slow_linears):
        format = (getattr(op, "sites", None) or [op.site])[0].format
        if format.rows * format.cols >= _NOTICEABLE_WEIGHTS:
            notice(
                "generate runs some linears with the kernel for training, which is slower for a "
                f"few rows: its own needs inputs and blocks in multiples of {GROUP_SIZE}, and an "
                "unquantized weight stored as [outputs, inputs]"
            )
