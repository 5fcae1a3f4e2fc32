"""What a bound layer's `.weight` is: the decoded base plus the adapter, `W + s B A`.

Under DoRA, each output is also multiplied by its factor in `rescale`.

That makes any code that uses the weight right. While Dynamo traces, it is one op, which passes
join with the matmul that reads it. Outside a graph it is a lazy tensor that does the same when it
meets its matmul. Only some other use forms the matrix.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.notices import notice
from lorapass.runtime.core.lazy_tensor import LazyTensor, Recipe, computed
from lorapass.runtime.eager.lazy_experts import LazyStack
from lorapass.runtime.eager.sharded import whole_linear, whole_matrix
from lorapass.runtime.ops.gradient_scale import run_scaled
from lorapass.runtime.ops.linear.dora import AdapterDropout
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import Operands, Site, compute_dtype_for
from lorapass.runtime.ops.sharded.embedding import ShardedEmbedding
from lorapass.runtime.quant.format import FLOAT_DTYPES
from lorapass.runtime.quant.quantization import dequantize

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


def decoded_base(site: Site, stored: Tensor) -> Tensor:
    """The whole frozen `[out, in]` matrix, or stack, in fp32. If sharded, a collective call."""

    def decoded(matrix: Tensor) -> Tensor:
        weight = dequantize(site.matrix(matrix), site.format)
        return weight if site.sharding is None else whole_matrix(site, weight)

    return site.for_each_matrix(decoded, stored)


def add_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`W + s B A` in fp32, for a matrix or a stack."""
    add = torch.addmm if weight.ndim == 2 else torch.baddbmm
    return add(weight.float(), b.float(), a.float(), alpha=scale)


def _merged(
    site: Site,
    dtype: torch.dtype,
    stored: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    rescale: Tensor | None,
) -> Tensor:
    with torch.autocast(stored.device.type, enabled=False):
        weight = decoded_base(site, stored)
        if a is not None and b is not None:
            weight = add_adapter(weight, a, b, site.scale)
    weight = weight if rescale is None else weight * rescale[:, None]
    return (weight.mT if site.transposed else weight).to(dtype).contiguous()


def _require_runnable(stored: Tensor, dtype: torch.dtype) -> None:
    """A quantized weight keeps its bytes under a cast, and also serves a model in float64."""
    if dtype not in FLOAT_DTYPES and (stored.dtype == dtype or dtype != torch.float64):
        raise ModelError(f"the model has been cast to {dtype}; weights must be fp32, bf16 or fp16")


@torch.library.custom_op("lorapass::site_weight", mutates_args=())
def site_weight(
    stored: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    salt: Tensor | None,
    site: str,
    dtype: torch.dtype,
    rescale: Tensor | None,
) -> Tensor:
    """The traced form. Passes replace it, so this body runs only under another compiler."""
    if salt is not None or rescale is not None:
        raise ModelError("dropout and DoRA need lorapass's own passes, and this graph skips them")
    notice("another compiler traced a transformed layer: its weight is decoded whole (slow)")
    return _merged(Site.decode(site), dtype, stored, a, b, None)


@site_weight.register_fake
def _(
    stored: Tensor, a: Any, b: Any, salt: Any, site: str, dtype: torch.dtype, rescale: Any
) -> Tensor:
    _require_runnable(stored, dtype)
    return stored.new_empty(Site.decode(site).shape, dtype=dtype)


def _save_adapter(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.site = Site.decode(inputs[4])
    ctx.save_for_backward(*inputs[1:3])


def _site_weight_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    scaled = (grad.mT if ctx.site.transposed else grad).to(a.dtype) * ctx.site.scale
    return grad if ctx.needs_input_grad[0] else None, b.mT @ scaled, scaled @ a.mT, *[None] * 4


site_weight.register_autograd(_site_weight_backward, setup_context=_save_adapter)


@torch.compiler.disable
def lazy_weight(
    stored: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    salt: Tensor | None,
    site: str,
    dtype: torch.dtype,
    rescale: Tensor | None,
) -> Tensor:
    """The form outside a graph, with the arguments of `site_weight`."""
    _require_runnable(stored, dtype)
    decoded, operands = Site.decode(site), Operands(stored, None, a, b, salt)
    # As with a parameter, what counts is the gradient mode where it is used, not where it is read.
    with torch.enable_grad():
        if decoded.experts:
            decode = functools.partial(_read_whole, decoded, dtype, False, salt is not None)
            return LazyStack.build(decoded, operands, dtype, decode)
        return LazyWeight.build(decoded, operands, rescale, dtype, False)


class LazyWeight(LazyTensor):
    """`flipped` says that it has been transposed since the model read it."""

    site: Site
    operands: Operands
    rescale: Tensor | None
    flipped: bool

    @classmethod
    def build(
        cls,
        site: Site,
        operands: Operands,
        rescale: Tensor | None,
        dtype: torch.dtype,
        flipped: bool,
    ) -> "LazyWeight":
        compute = functools.partial(_read_whole, site, dtype, flipped, operands.salt is not None)
        shape = site.shape[::-1] if flipped else site.shape
        inputs = (operands.weight, operands.a, operands.b, rescale)
        weight = cls.of(Recipe(compute, inputs, shape, dtype, is_weight=True))
        weight.site, weight.operands = site, operands
        weight.rescale, weight.flipped = rescale, flipped
        return weight

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            if _is_weight(named["weight"], input_first=False):
                return named["weight"].linear(named["input"], named.get("bias"))
        elif func is F.embedding and _is_sharded_table(args[1], kwargs or {}):
            table = args[1]
            return ShardedEmbedding(table.site.sharding)(
                args[0], table.operands.weight, table.dtype
            )
        elif not kwargs:
            if func in _MATMULS and _is_weight(args[1], input_first=True):
                return args[1].linear(args[0], None)
            if func is torch.addmm and _is_weight(args[2], input_first=True):
                return args[2].linear(args[1], args[0])
            if func in _TRANSPOSES or (func is Tensor.transpose and (args[1] - args[2]) % 2):
                old = args[0]
                return cls.build(old.site, old.operands, old.rescale, old.dtype, not old.flipped)
        return super().__torch_function__(func, types, args, kwargs)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None and bias.shape != (self.site.whole_format.rows,):
            return self.linear(x, None) + bias
        x = computed(x)
        if self.rescale is None:
            return self._product(x, self.operands._replace(bias=bias))
        salt = self.operands.salt
        dropped = x if salt is None else AdapterDropout(self.site)(x, salt)
        y = self._product(dropped, self.operands._replace(salt=None))
        y = y + y * (self.rescale - 1).to(y.dtype)
        if salt is not None:
            y = y + self._product(x - dropped, Operands(self.operands.weight))
        return y if bias is None else y + bias.to(y.dtype)

    def _product(self, x: Tensor, operands: Operands) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        compute_dtype = compute_dtype_for(self.site.precision, x.device)

        def product(x: Tensor, operands: Operands) -> Tensor:
            if self.site.sharding is not None:
                return whole_linear(self.site, compute_dtype, x, operands, dtype)
            return LoraLinears((self.site,), compute_dtype)(x, [operands], [dtype])[0]

        return run_scaled(compute_dtype, product, x, operands)


def _is_sharded_table(value: Any, options: dict[str, Any]) -> bool:
    if not _is_weight(value, input_first=False) or options.get("max_norm") is not None:
        return False
    return value.site.is_sharded_table and value.operands.a is None


def _is_weight(value: Any, input_first: bool) -> bool:
    """Whether `value` is a bound weight laid out `[in, out]` (or not), as its matmul needs."""
    return isinstance(value, LazyWeight) and (value.site.transposed != value.flipped) == input_first


def _read_whole(
    site: Site,
    dtype: torch.dtype,
    flipped: bool,
    has_dropout: bool,
    stored: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    rescale: Tensor | None,
) -> Tensor:
    dropout = ", and adapter dropout does not apply to that use" if has_dropout else ""
    what = "a stack of experts" if site.experts else "a linear's weight"
    notice(f"{what} is read outside its matmul: it is decoded whole (slow){dropout}")
    weight = _merged(site, dtype, stored, a, b, rescale)
    return weight.T if flipped else weight
