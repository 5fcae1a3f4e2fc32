"""The format of a weight that is not quantized."""

from dataclasses import dataclass

from torch import Tensor

from lorapass.runtime.quant.format import WeightFormat


@dataclass(frozen=True)
class Dense(WeightFormat):
    """A plain float matrix, in the dtype that it arrived in."""

    quant = "none"
    is_quantized = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.rows, self.cols

    def encode(self, weight: Tensor) -> Tensor:
        return weight

    def decode(self, stored: Tensor) -> Tensor:
        return stored.float()

    def cut_from(self, whole: Tensor) -> Tensor:
        return self.crop(whole).contiguous()
