"""The steps that rounding to a table of values takes, in any format."""

import torch
import torch.nn.functional as F
from torch import Tensor


def in_blocks(values: Tensor, size: int) -> Tensor:
    """A vector as fp32 rows of `size`, the last padded with zeros."""
    return F.pad(values.float(), (0, -len(values) % size)).view(-1, size)


def midpoints(ascending: Tensor) -> Tensor:
    """The bounds between neighbouring values of a table."""
    return (ascending[:-1] + ascending[1:]) / 2


def table_of(values: tuple[float, ...]) -> Tensor:
    """An fp32 table on the host, whatever the default device and dtype."""
    return torch.tensor(values, dtype=torch.float32, device="cpu")
