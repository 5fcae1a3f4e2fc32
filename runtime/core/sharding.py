"""How a weight is divided among tensor-parallel ranks."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.memory.host_copies import constant_on

COLUMN, ROW = "column", "row"

Ranges = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """The part of a larger matrix that a shard holds: some ranges of rows, one range of columns."""

    whole_rows: int
    whole_cols: int
    row_ranges: tuple[tuple[int, int], ...]
    first_col: int


class TpGroup(NamedTuple):
    """A tensor-parallel group: its global ranks, this rank's place, and the plan's `mc2`."""

    ranks: tuple[int, ...]
    tp_rank: int
    mc2: str

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class Sharding:
    """How a linear is divided among the tensor-parallel ranks.

    `ranges` has each rank's outputs (`COLUMN`) or inputs (`ROW`) among `features`.

    Together they cover all. Outputs may be on several ranks, as a shared key-value head is.
    """

    role: str
    features: int
    ranges: tuple[Ranges, ...]
    tp_group: TpGroup

    @property
    def own_ranges(self) -> Ranges:
        return self.ranges[self.tp_group.tp_rank]

    @property
    def own_count(self) -> int:
        return sum(stop - start for start, stop in self.own_ranges)

    @property
    def divides(self) -> bool:
        """Whether some rank needs less than all outputs."""
        return any(ranges != ((0, self.features),) for ranges in self.ranges)

    @property
    def partitions_outputs(self) -> bool:
        """Whether each rank has one run of the outputs, and each output one rank."""
        lengths = [stop - start for ranges in self.ranges for start, stop in ranges]
        is_one_each = len(lengths) == len(self.ranges) and sum(lengths) == self.features
        return self.role == COLUMN and is_one_each

    def window(self, rows: int, cols: int) -> Window:
        """This rank's part of the whole `[rows, cols]` weight."""
        if self.role == COLUMN:
            return Window(rows, cols, self.own_ranges, 0)
        return Window(rows, cols, ((0, rows),), self.own_ranges[0][0])

    def take(self, whole: Tensor, dim: int) -> Tensor:
        parts = [whole.narrow(dim, start, stop - start) for start, stop in self.own_ranges]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def spread(self, own: Tensor, dim: int) -> Tensor:
        """The transpose of `take`: zeros wherever this rank has nothing."""
        whole = own.new_zeros(*own.shape[:dim], self.features, *own.shape[dim + 1 :])
        return whole.index_copy_(dim, indices_on(own.device, self.own_ranges), own)

    def is_first_holder(self) -> Tensor:
        """For each of this rank's features, whether no earlier rank has it."""
        earlier = tuple(pair for ranges in self.ranges[: self.tp_group.tp_rank] for pair in ranges)
        return ~torch.isin(indices_in(self.own_ranges), indices_in(earlier))

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "Sharding":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        ranks, tp_rank, mc2 = fields["tp_group"]
        ranges = tuple(tuple(map(tuple, own)) for own in fields["ranges"])
        return Sharding(
            fields["role"], fields["features"], ranges, TpGroup(tuple(ranks), tp_rank, mc2)
        )


@functools.cache
def indices_in(ranges: Ranges) -> Tensor:
    indices = [index for start, stop in ranges for index in range(start, stop)]
    with torch.inference_mode(False):
        return torch.tensor(indices, dtype=torch.int64, device="cpu")


def indices_on(device: torch.device, ranges: Ranges) -> Tensor:
    return constant_on(device, indices_in, ranges)


def ranges_of(indices: Iterable[int]) -> Ranges:
    """Sorted indices as runs."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    return tuple((start, stop) for start, stop in runs)
