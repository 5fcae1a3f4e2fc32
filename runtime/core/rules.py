"""What the rules of an op are given, and what its rules for layout and traffic answer."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lorapass.runtime.core.tensor_type import Shape

# Stands for an operand that is neither a tensor nor a size, and that only a run would give.
UNKNOWN = object()


class OperandError(Exception):
    """Raised by a type rule: these operands do not fit the op."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph, as the rules for layout, traffic and cost see it.

    For a cost rule, sizes are numbers. For the others they may be expressions. Of a tuple of
    tensors, `shape` and `dtype` are the first one's, and `elements` and `bytes` count all.

    `name` is the weight's if it is one, `is_expanded` says that it is a view that repeats
    elements, and `unpadded` counts the elements but those that the model itself padded on.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    elements: Any
    bytes: Any
    unpadded: Any
    requires_grad: bool = False
    is_parameter: bool = False
    is_expanded: bool = False


class Call:
    """One call of an op, as its rules see it: `call.x` is the operand that `__call__` names `x`.

    A tensor is a `TensorType` for the type rule, and a `Value` for the others, which also get the
    `result`. `tensors` lists the tensors among all operands, each once.
    """

    def __init__(self, operands: Mapping[str, Any], tensors: Sequence[Any], result: Any) -> None:
        vars(self).update(operands)
        self.tensors, self.result = tensors, result

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the op has no operand {name!r}")


class Layout(enum.Flag):
    """How the tensor-parallel ranks hold a value and its gradient. `a | b` is either of two."""

    #: The same on every rank, and so is its gradient.
    WHOLE = enum.auto()
    #: One rank's features, or its term of a sum. The ranks' gradients add up to the true one.
    LOCAL = enum.auto()
    #: One rank's span of the flattened tokens, with its true gradient.
    TOKEN_SHARD = enum.auto()
    #: Whole, behind a `CopyToRegion` that will sum the ranks' gradients.
    ENTERED = enum.auto()

    def __str__(self) -> str:
        names = (str(each.name).lower() for each in Layout if each in self)
        return " or ".join(names).replace("token_shard", "a token shard")


class Layouts(NamedTuple):
    """What a layout rule answers: the result's layout, and those that operands must have."""

    result: Layout
    required: Mapping[Value, Layout]


ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all-gather", "reduce-scatter", "all-reduce"
SEND = "send"
FORWARD, BACKWARD, RECOMPUTE, STEP = "forward", "backward", "recompute", "step"
# Ranks sum in fp32.
SUM_BYTES = torch.float32.itemsize
# More tokens than any batch has.
NEVER = 2**62


class Collective(NamedTuple):
    """One exchange among ranks: what a traffic rule lists.

    An empty `name` stands for that of the linear whose result the op reads. `bytes` is the size of
    the whole tensor: an expression, where shapes are dynamic. It is fused with a matmul from
    `fused_from` tokens on: through shared memory, and otherwise.
    """

    name: str
    kind: str
    phase: str
    bytes: Any
    fused_from: tuple[int, int] = (NEVER, NEVER)
    stage: int = 0
    group: str = "tp"
