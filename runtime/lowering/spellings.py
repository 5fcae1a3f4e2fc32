"""The ways in which a model may spell a product with a weight, or with a stack of experts.

To accept one more in graphs and in eager calls alike, add it here.
"""

import enum
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.lowering.builder import Builder, TensorLike
from lorapass.runtime.ops.linear.lora_experts import Routing

LINEAR_PRODUCTS = frozenset({"linear", "matmul", "mm", "addmm", "einsum"})
EXPERT_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "einsum", "grouped_mm"})
CONVERSIONS = frozenset(
    {"to", "float", "bfloat16", "half", "double", "type", "type_as", "contiguous"}
)
INDEX_DTYPES = (torch.int32, torch.int64)

_STACK_EINSUM = re.compile(r"(\w)(\w)(\w),\1(?:\3(\w)|(\w)\3)->\1\2(?:\4|\5)")
_EAGER_NAMES: dict[Any, str] = {
    **{
        getattr(owner, name): name
        for name in {*LINEAR_PRODUCTS, *EXPERT_PRODUCTS, *CONVERSIONS, "t", "transpose", "unbind"}
        for owner in (torch, F, Tensor)
        if callable(getattr(owner, name, None))
    },
    **dict.fromkeys(
        (torch.swapaxes, torch.swapdims, Tensor.swapaxes, Tensor.swapdims), "transpose"
    ),
    **{getattr(Tensor, name).__get__: name for name in ("T", "mT")},
    Tensor.__matmul__: "matmul",
    Tensor.__getitem__: "getitem",
    F.embedding: "embedding",
}


class TorchCall(NamedTuple):
    """A call of a torch op, under the name that passes know it by. A method's `self` is first."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @staticmethod
    def named(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "TorchCall":
        """A call without the options that are None, which is their default."""
        return TorchCall(
            name, args, {key: value for key, value in kwargs.items() if value is not None}
        )

    @staticmethod
    def of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "TorchCall":
        """An eager call. Its name is empty if no spelling has a use for the function."""
        name = "grouped_mm" if is_grouped_mm(function) else _EAGER_NAMES.get(function, "")
        return TorchCall.named(name, args, kwargs) if kwargs else TorchCall(name, args, {})

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)


def is_grouped_mm(function: Any) -> bool:
    """Whether it is torch's `grouped_mm`, under any name, or transformers' for other dtypes."""
    name = getattr(function, "__name__", "").removesuffix(".default")
    return name in ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def is_choice(index: Any) -> bool:
    """Whether an index (a number, a tensor or its type) names one expert, or one for each row."""
    return type(index) is int or (getattr(index, "dtype", None) in INDEX_DTYPES and index.ndim < 2)


class WeightStep(enum.Enum):
    """What may be done to a weight on its way to a product, which absorbs it."""

    TRANSPOSE = enum.auto()  # Of each matrix.
    CONVERT = enum.auto()  # A cast, or a change of strides.
    INDEX = enum.auto()  # `stack[index]`, if the index `is_choice`.
    UNBIND = enum.auto()  # Into its experts.


def weight_step(call: TorchCall, ndim: int) -> WeightStep | None:
    """What the call does to its first argument, a weight with `ndim` dims."""
    if call.name in CONVERSIONS:
        return WeightStep.CONVERT
    if call.name == "getitem":
        return WeightStep.INDEX
    if call.name == "unbind":
        return WeightStep.UNBIND if call.argument(1, "dim", 0) == 0 else None
    swaps = call.name == "mT" or (call.name in ("t", "T") and ndim == 2)
    if call.name == "transpose" and ndim:
        dims = call.argument(1, "dim0"), call.argument(2, "dim1")
        swaps = {dim % ndim - ndim for dim in dims if isinstance(dim, int)} == {-2, -1}
    return WeightStep.TRANSPOSE if swaps else None


class WeightUse(NamedTuple):
    """A weight as a product reads it.

    `weight[picks]`, whose matrices a product reads as `[in, out]` if `transposed`.

    A weight that `is_bound` is known to be a linear's. A plain parameter is taken for one only in
    the usual spellings, as the others also serve for matrices that mix tokens.
    """

    weight: Any
    transposed: bool
    picks: Any = None
    is_bound: bool = True


# Given a product's operand and whether it stands as `[in, out]`: the weight behind it, if any.
FindWeight = Callable[[TensorLike, bool], WeightUse | None]


class LinearProduct(NamedTuple):
    """A recognised linear.

    `x` times a weight, plus `bias`: a vector, or else `addend`, which has some other shape.
    """

    x: TensorLike
    use: WeightUse
    bias: TensorLike = None
    addend: TensorLike = None


def as_linear(builder: Builder, call: TorchCall, find_weight: FindWeight) -> LinearProduct | None:
    """The call as a product with a 2-D weight, if it is one."""
    if (operands := _linear_operands(call)) is None:
        return None
    x, matrix, transposed, bias = operands
    if (use := find_weight(matrix, transposed)) is None:
        return None
    outputs = builder.type_of(matrix).shape[1 if transposed else 0]
    if bias is None or builder.type_of(bias).shape == (outputs,):
        return LinearProduct(x, use, bias)
    return LinearProduct(x, use, addend=bias) if use.is_bound else None


def _linear_operands(call: TorchCall) -> tuple[TensorLike, TensorLike, bool, TensorLike] | None:
    """The input, the matrix, whether that stands as `[in, out]`, and the bias."""
    name, args, kwargs = call
    if name == "linear":
        return (
            call.argument(0, "input"),
            call.argument(1, "weight"),
            False,
            call.argument(2, "bias"),
        )
    if kwargs:
        return None
    if name in ("matmul", "mm"):
        return args[0], args[1], True, None
    if name == "addmm":
        return args[1], args[2], True, args[0]
    if name == "einsum" and len(args) == 3 and (layout := _linear_einsum(args[0])) is not None:
        return args[1], args[2], layout, None
    return None


def _linear_einsum(equation: Any) -> bool | None:
    """If it multiplies the last dim of `x` by a matrix: whether that stands as `[in, out]`."""
    if not isinstance(equation, str):
        return None
    operands, _, result = equation.replace(" ", "").partition("->")
    x, _, weight = operands.partition(",")
    inner, outer = x[-1:], result[-1:]
    if x[:-1] != result[:-1] or inner in result or outer in x:
        return None
    return {outer + inner: False, inner + outer: True}.get(weight)


def add_bias(builder: Builder, y: TensorLike, bias: TensorLike) -> TensorLike:
    """`y + bias` in `y`'s dtype. `bias` may be None."""
    if bias is None:
        return y
    return builder.elementwise(operator.add, y, builder.cast(bias, builder.type_of(y).dtype))


class ExpertProducts(NamedTuple):
    """Spells a product with a 3-D weight, or with some of its matrices, by way of `multiply`."""

    builder: Builder
    find_stack: FindWeight
    multiply: Callable[[TensorLike, WeightUse, Routing], TensorLike]

    def lower(self, call: TorchCall) -> TensorLike:
        """The call's result. None if it is no such product, and then nothing has been built."""
        name, args, kwargs = call
        if name == "grouped_mm":
            return self._grouped(call)
        if name == "linear":
            return self._linear(call)
        if kwargs:
            return None
        if name == "einsum" and len(args) == 3 and (layout := _stack_einsum(args[0])) is not None:
            return self._each(args[1], args[2], layout)
        return self._matmul(*args) if name in ("bmm", "matmul", "mm") else None

    def _grouped(self, call: TorchCall) -> TensorLike:
        """Rows that are sorted by expert, with the offsets at which each expert's rows end."""
        x, matrices = call.argument(0, "mat_a"), call.argument(1, "mat_b")
        options = call.kwargs.keys() - {"mat_a", "mat_b", "offs"}
        if x is None or matrices is None or options or any(o is not None for o in call.args[3:]):
            return None
        if (ends := call.argument(2, "offs")) is None:
            return self._each(x, matrices, True)
        use, type_of = self.find_stack(matrices, True), self.builder.type_of
        if use is None or use.picks is not None or type_of(x).ndim != 2:
            return None
        groups, experts = type_of(ends).shape[0], type_of(matrices).shape[0]
        is_malformed = isinstance(groups, int) and groups != experts
        return None if is_malformed else self.multiply(x, use, Routing(ends))

    def _linear(self, call: TorchCall) -> TensorLike:
        matrix = call.argument(1, "weight")
        if self.builder.type_of(matrix).ndim != 2:
            return None
        y = self._each(call.argument(0, "input"), matrix, False)
        return None if y is None else add_bias(self.builder, y, call.argument(2, "bias"))

    def _matmul(self, left: TensorLike, right: TensorLike) -> TensorLike:
        """With chosen experts on the left, `W x` is `(x^T W^T)^T`."""
        builder, use = self.builder, self.find_stack(left, False)
        if use is None or use.picks is None:
            return self._each(left, right, True)
        matrices, columns = builder.type_of(left).shape, builder.type_of(right).shape
        is_usual = len(columns) == len(matrices) and columns[:-2] == matrices[:-2]
        if is_usual or (use.is_bound and len(columns) > 1 and _fits(columns, matrices)):
            return builder.transpose(self._each(builder.transpose(right), left, False))
        return None if len(columns) == len(matrices) else self._each(left, right, True)

    def _each(self, x: TensorLike, matrices: TensorLike, transposed: bool) -> TensorLike:
        """`x` times one expert, or each `x[i]` times `matrices[i]`."""
        if (use := self.find_stack(matrices, transposed)) is None:
            return None
        shape, stack = self.builder.type_of(x).shape, self.builder.type_of(matrices).shape
        if not _fits(shape, stack):
            return None
        if len(stack) == 3 and shape[:-2] != stack[:-2]:
            x = self.builder.expand(x, stack[0])
        return self.multiply(x, use, Routing(picks=use.picks))


def _fits(x: Sequence[Any], matrices: Sequence[Any]) -> bool:
    """Whether these shapes have one matrix for all of `x`, or `x` can give rows to each matrix."""
    if len(matrices) == 2 or x[:-2] == matrices[:-2]:
        return True
    return len(x) > 1 and x[:-2] in ((), (1,)) and isinstance(matrices[0], int)


def _stack_einsum(equation: Any) -> bool | None:
    """If it multiplies each `x[e]` by its matrix: whether those stand as `[in, out]`."""
    found = isinstance(equation, str) and _STACK_EINSUM.fullmatch(equation.replace(" ", ""))
    if not found or len(set(found.groups()) - {None}) < 4:
        return None
    return found[4] is not None
