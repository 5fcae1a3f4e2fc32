"""The step's kernel for the linears of a generation that runs op by op."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lorapass.generation.native.linears import step_linear
from lorapass.generation.native.maps import NotNativeError
from lorapass.generation.native.slots import Given, Held, Slots
from lorapass.runtime.core.tensor_type import FLOAT_DTYPES
from lorapass.runtime.eager.bound_weight import reading_weights_with
from lorapass.runtime.eager.lazy_weight import LazyWeight, WeightView
from lorapass.runtime.kernels.by_name import native_family
from lorapass.runtime.kernels.cpu import decoding
from lorapass.runtime.ops.linear.site import compute_dtype_for


@contextlib.contextmanager
def quick_linears(kernel: str | None) -> Iterator[None]:
    """Within it, a bound weight is made once and knows a quick product, if there is a `kernel`."""
    weights: dict[Any, LazyWeight] = {}

    def read(lazy_weight: Callable[..., Any], *arguments: Any) -> Tensor:
        stored, a, b, salt, _, dtype, rescale = arguments
        if kernel is None or salt is not None or rescale is not None or not stored.is_cpu:
            return lazy_weight(*arguments)
        # The weight holds these tensors, so that their ids stay unique.
        key = id(stored), id(a), id(b), dtype
        if (weight := weights.get(key)) is None:
            weight = lazy_weight(*arguments)
            # It is kept once it has met a linear. Any other may hold its decoded matrix.
            keep = functools.partial(weights.__setitem__, key)
            weight.quick_linear = _QuickLinear(weight.view_of_weight, kernel, keep)
        return weight

    try:
        with reading_weights_with(read):
            yield
    finally:
        weights.clear()


class _QuickLinear:
    """`F.linear` with one weight in fp32, as one instruction. It gives None where it cannot."""

    def __init__(self, view: WeightView, kernel: str, keep: Callable[[Any], None]) -> None:
        self._keep, self._few_rows = keep, decoding.few_rows(kernel)
        self._view, self._family = view, native_family(decoding.Decoding, kernel)
        site = view.site
        self._is_possible = not (site.sharding or site.experts or site.transposed)
        self._bias: Any = self
        self._codes: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        self._keep(weight)
        format = self._view.site.format
        count = x.numel() // format.cols
        is_plain = type(x) is Tensor and x.is_cpu and x.dtype in FLOAT_DTYPES
        if not (self._is_possible and is_plain and x.shape[-1:] == (format.cols,)):
            return None
        if not 0 < count <= self._few_rows or torch.is_grad_enabled():
            return None
        if bias is not self._bias and not self._prepare(bias):
            return None
        inputs = x.float().contiguous()
        y = inputs.new_empty(*x.shape[:-1], format.rows)
        self._addresses[:2, 0] = inputs.data_ptr(), y.data_ptr()
        self._family.run_alone(self._stretch(count), self._slots, self._scratch)
        return y

    def _prepare(self, bias: Tensor | None) -> bool:
        site, slots = self._view.site, Slots()
        if bias is not None and (bias.shape != (site.format.rows,) or not bias.is_cpu):
            return False
        self._x, result = slots.add(Given(0)), slots.add(Given(1))
        operands = self._view.operands._replace(bias=bias)
        try:
            self._linear = step_linear(site, operands, slots, lambda tensor: tensor, result)
        except NotNativeError:
            self._is_possible = False
            return False
        self._held = [each.prepare(each.node) for each in slots.all if isinstance(each, Held)]
        addresses = [0, 0, *(each.data_ptr() for each in self._held)]
        self._slots = torch.tensor([(address, 0) for address in addresses], device="cpu")
        self._addresses, self._bias, self._codes = self._slots.numpy(), bias, {}
        self._scratch = site.format.cols, decoding.padded_rank(self._linear.rank)
        return True

    def _stretch(self, count: int) -> Tensor:
        if count not in self._codes:
            dtype = compute_dtype_for(self._view.site.precision, torch.device("cpu"))
            code = decoding.in_memory(
                decoding.linears_instruction(
                    [self._linear], dtype, self._x, count, decoding.NOWHERE, 0
                )
            )
            self._codes[count] = torch.tensor([[code.data_ptr(), len(code), 0]], device="cpu"), code
        return self._codes[count][0]
