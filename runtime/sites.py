"""A site is one linear of the model: constants (`Site`) and tensors (`Operands`)."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.runtime.dropout import mask_key
from lorapass.runtime.formats import WeightFormat
from lorapass.runtime.kernels import Part, kernel_for
from lorapass.runtime.masks import Mask


class Operands(NamedTuple):
    """`salt` tells this site's dropout masks from the others'. Without it nothing is dropped."""

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    salt: Tensor | None = None


@dataclass(frozen=True)
class Site:
    """It has no name, so that equal layers can share one traced graph.

    `transposed` says that the model sees the weight as `[in, out]`, as Conv1D does.
    """

    format: WeightFormat
    transposed: bool = False
    scale: float = 1.0
    dropout: float = 0.0
    precision: str = "auto"

    @property
    def shape(self) -> tuple[int, int]:
        """The weight's shape as the model sees it."""
        rows, cols = self.format.rows, self.format.cols
        return (cols, rows) if self.transposed else (rows, cols)

    def matrix(self, weight: Tensor) -> Tensor:
        """The stored weight, laid out as kernels take it."""
        if self.format.is_quantized:
            return weight.contiguous()
        weight = weight if 1 in weight.stride() else weight.contiguous()
        return weight.T if self.transposed else weight

    def mask(self, salt: Tensor | None) -> Mask | None:
        return None if salt is None else Mask(self.dropout, mask_key(int(salt)))

    def part(self, operands: Operands) -> Part:
        weight, bias, a, b, salt = operands
        return Part(
            self.matrix(weight), self.format, fp32(bias), fp32(a), fp32(b), self.scale,
            self.mask(salt),
        )  # fmt: skip

    def encode(self) -> str:
        """As text, the one kind of constant that passes through a traced op unchanged."""
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    @functools.cache
    def decode(text: str) -> "Site":
        fields = json.loads(text)
        return Site(**{**fields, "format": WeightFormat(**fields["format"])})


def arithmetic_for(precision: str, device: torch.device) -> torch.dtype:
    """The dtype that matmul factors are rounded to."""
    if precision == "auto":
        return kernel_for(device).fastest_arithmetic
    return torch.bfloat16 if precision == "bf16" else torch.float32


def activation_dtype(arithmetic: torch.dtype) -> torch.dtype:
    """The dtype in which the factors of a matmul are passed and saved."""
    return torch.float32 if arithmetic == torch.float32 else torch.bfloat16


def fp32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()
