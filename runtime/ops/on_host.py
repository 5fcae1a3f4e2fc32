"""The op that gives a graph the host's copies of its batch."""

from dataclasses import dataclass

from torch import Tensor

from lorapass.runtime.core import op_costs
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.memory.host_copies import on_host


@dataclass(frozen=True)
class OnHost(Op):
    """Integer or boolean tensors on the host, which wait for the device once at most."""

    traits = Trait.RANK_LOCAL
    cost = staticmethod(op_costs.view)

    def __call__(self, *values: Tensor) -> tuple[Tensor, ...]:
        return on_host(*values)

    def result_type(self, call: Call) -> tuple[TensorType, ...]:
        return tuple(call.values)
