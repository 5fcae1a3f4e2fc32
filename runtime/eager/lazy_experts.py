"""What a bound stack of experts is outside a graph: a lazy tensor that waits for its matmul."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.runtime.core.lazy_tensor import LazyTensor, Recipe, computed
from lorapass.runtime.eager.sharded import whole_experts
from lorapass.runtime.ops.gradient_scale import run_scaled
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site, compute_dtype_for

_MATMULS = (
    *(torch.bmm, torch.matmul, torch.mm),
    *(Tensor.bmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__),
)
_MATRIX_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__)  # type: ignore[attr-defined]
_STACK_EINSUM = re.compile(r"(\w)(\w)(\w),\1(?:\3(\w)|(\w)\3)->\1\2(?:\4|\5)")


def is_grouped_mm(function: Any) -> bool:
    """torch's, under any of its names, or the op that transformers has for other dtypes."""
    name = getattr(function, "__name__", "").removesuffix(".default")
    return name in ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def einsum_layout(equation: Any) -> bool | None:
    """If it multiplies each `x[e]` by its matrix: whether those stand as `[in, out]`."""
    found = isinstance(equation, str) and _STACK_EINSUM.fullmatch(equation.replace(" ", ""))
    if not found or len(set(found.groups()) - {None}) < 4:
        return None
    return found[4] is not None


class LazyStack(LazyTensor):
    """`stack[picks]`, with each matrix transposed if it is `flipped`.

    `decode` makes the whole stack from its stored weight and its adapter.
    """

    site: Site
    operands: Operands
    decode: Callable[..., Tensor]
    picks: Any
    flipped: bool

    @classmethod
    def build(
        cls,
        site: Site,
        operands: Operands,
        dtype: torch.dtype,
        decode: Callable[..., Tensor],
        picks: Any = None,
        flipped: bool = False,
    ) -> "LazyStack":
        experts, *matrix = site.shape
        leading = (experts,) if picks is None else getattr(picks, "shape", ())
        shape = (*leading, *matrix[:: -1 if flipped else 1])
        compute = functools.partial(_read, decode, picks, flipped)
        inputs, is_copy = (operands.weight, operands.a, operands.b), isinstance(picks, Tensor)
        stack = cls.of(Recipe(compute, inputs, shape, dtype, is_weight=not is_copy))
        stack.site, stack.operands, stack.decode = site, operands, decode
        stack.picks, stack.flipped = picks, flipped
        return stack

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if value is not None}
        result = _product(func, args, options)
        if result is None and not options and args and isinstance(args[0], LazyStack):
            result = args[0].rearranged(func, args[1:])
        return super().__torch_function__(func, types, args, kwargs) if result is None else result

    def rearranged(self, func: Any, args: Any) -> Any:
        """The result of an op that only chooses or transposes experts. None for any other."""
        but = functools.partial(
            self.build, self.site, self.operands, self.recipe.dtype, self.decode
        )
        if func is Tensor.__getitem__ and self.picks is None and is_choice(args[0]):
            return but(args[0], self.flipped)
        if func in (Tensor.unbind, torch.unbind) and self.picks is None and args in ((), (0,)):
            return tuple(but(expert, self.flipped) for expert in range(len(self)))
        flips = func == Tensor.mT.__get__ or (func in _MATRIX_TRANSPOSES and self.ndim == 2)  # type: ignore[attr-defined]
        if func in (Tensor.transpose, torch.transpose):
            flips = {dim % self.ndim - self.ndim for dim in args} == {-2, -1}
        return but(self.picks, not self.flipped) if flips else None

    def times(self, x: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
        op = LoraExperts(self.site, compute_dtype_for(self.site.precision, x.device))

        def product(x: Tensor, operands: Operands) -> Tensor:
            if self.site.sharding is not None:
                return whole_experts(op, x, operands, dtype, routing)
            return op(x, [operands], [dtype], routing)[0]

        return run_scaled(op.compute_dtype, product, computed(x), self.operands)


def _read(decode: Callable[..., Tensor], picks: Any, flipped: bool, *tensors: Any) -> Tensor:
    values = decode(*tensors, None)
    values = values if picks is None else values[picks]
    return values.mT if flipped else values


def is_choice(index: Any) -> bool:
    """Whether it names one expert, or one for each row."""
    is_tensor = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return type(index) is int or (is_tensor and index.ndim < 2)


def _product(func: Any, args: Any, options: dict[str, Any]) -> Tensor | None:
    if is_grouped_mm(func) and len(args) in (2, 3) and options.keys() <= {"offs"}:
        x, stack, ends = args[0], args[1], args[2] if len(args) > 2 else options.get("offs")
        if ends is None:
            return _each(x, stack, True)
        if x.ndim == 2 and _is_stack(stack, True) and stack.picks is None:
            return stack.times(x, Routing(ends), x.dtype) if len(ends) == len(stack) else None
    elif func is F.linear and len(args) > 1 and args[1].ndim == 2:
        y, bias = _each(args[0], args[1], False), args[2] if len(args) > 2 else options.get("bias")
        return y if y is None or bias is None else y + bias.to(y.dtype)
    elif func is torch.einsum and len(args) == 3 and (layout := einsum_layout(args[0])) is not None:
        return _each(args[1], args[2], layout)
    elif func in _MATMULS and not options:
        if _is_stack(args[0], False) and args[0].picks is not None and args[1].ndim > 1:
            y = _each(args[1].mT, args[0], False)
            return y if y is None else y.mT
        return _each(args[0], args[1], True)
    return None


def _each(x: Tensor, stack: Any, input_first: bool) -> Tensor | None:
    """`x` times one expert, or each `x[i]` times `stack[i]`."""
    if not _is_stack(stack, input_first):
        return None
    if stack.ndim == 3:
        if x.ndim not in (2, 3) or (x.ndim == 3 and len(x) not in (1, len(stack))):
            return None
        x = x.expand(len(stack), -1, -1)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return stack.times(x, Routing(picks=stack.picks), dtype)


def _is_stack(value: Any, input_first: bool) -> bool:
    return isinstance(value, LazyStack) and (value.site.transposed != value.flipped) == input_first
