"""Tensors that are computed when they are first read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lorapass.errors import ModelError
from lorapass.runtime.first_order import once_differentiable
from lorapass.runtime.op import Op

_METADATA_READS = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_meta")
    ),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
WRITTEN_WEIGHT = (
    "the weight of a quantized, adapted or sharded linear is computed when it is read, so it "
    "cannot be written to: change it before transform, or name its layer in train_modules"
)


@dataclass
class Recipe:
    """`compute(*inputs)`, to run later with the gradient mode and random state of now.

    If it `is_weight`, its value is a copy of what is stored, and a write to it would be lost.
    """

    compute: Callable[..., Tensor]
    inputs: Sequence[Any]
    shape: Sequence[int]
    dtype: torch.dtype
    is_weight: bool = False

    def __post_init__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._random_state = torch.get_rng_state()

    @functools.cached_property
    def value(self) -> Tensor:
        if not self.is_weight:
            return self.run(self.inputs)
        # A checkpoint must not count what this saves: its second run finds the value cached.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self.run(self.inputs)

    @property
    def is_computed(self) -> bool:
        return "value" in vars(self)

    def widened(self) -> "Recipe":
        def compute(*inputs: Any) -> Tensor:
            return self.run(inputs).float()

        return Recipe(compute, self.inputs, self.shape, torch.float32)

    def run(self, inputs: Sequence[Any]) -> Tensor:
        with torch.set_grad_enabled(self._grad_enabled), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            return self.compute(*inputs)


class LazyTensor(Tensor):
    """Knows its shape and dtype. Any other use computes it once, as an ordinary tensor."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return _Link.apply(cls, recipe, *recipe.inputs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_READS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if (
            func is Tensor.float
            and cls is LazyTensor
            and not kwargs
            and not (args[0].recipe.is_computed or args[0].recipe.is_weight)
        ):
            # Under mixed precision, accelerate widens every result, read or not.
            return cls.of(args[0].recipe.widened())
        # Forward gradients are off within a `Function`. Autograd links what that returns, and a
        # lazy view's value would go round that link.
        return _call_on_values(func, args, kwargs, watches_views=torch._C._is_fwd_grad_enabled())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A graph reads `.data` this way, and its result has no link to go round.
        is_data = func is torch.ops.aten.detach.default
        return _call_on_values(func, args, kwargs, watches_views=is_data)


def _call_on_values(func: Any, args: Any, kwargs: Any, watches_views: bool) -> Any:
    if _is_idle_clamp(func, args, kwargs or {}):
        return args[0]
    recipes = (leaf.recipe for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyTensor))
    weights = [recipe.value for recipe in recipes if recipe.is_weight]
    args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.recipe.value, (args, kwargs or {}))
    if not weights or any(weight.is_inference() for weight in weights):
        return func(*args, **kwargs)
    versions = [weight._version for weight in weights]
    result = func(*args, **kwargs)
    if func == _SET_DATA or versions != [weight._version for weight in weights]:
        raise ModelError(WRITTEN_WEIGHT)

    def watched(tensor: Tensor) -> Tensor:
        """A view of a weight, or its `.data`, must not be written to either."""
        if not any(_shares_memory(tensor, weight) for weight in weights):
            return tensor
        return LazyTensor.of(Recipe(lambda view: view, [tensor], tensor.shape, tensor.dtype, True))

    return tree_map_only(Tensor, watched, result) if watches_views else result


def _is_idle_clamp(func: Any, args: Any, kwargs: Any) -> bool:
    """Some models clamp a weight at each step, to bounds that it is far from."""
    if getattr(func, "__name__", "").partition(".")[0] not in ("clamp_", "clip_"):
        return False
    if not (args and isinstance(args[0], LazyTensor) and args[0].recipe.is_weight):
        return False
    value = args[0].recipe.value.detach()
    return torch.equal(value.clamp(*args[1:], **kwargs), value)


class _Link(torch.autograd.Function):
    """Gives a lazy tensor a gradient of its own: a user's `Function` takes it unread."""

    @staticmethod
    def forward(ctx: Any, kind: type[LazyTensor], recipe: Recipe, *inputs: Any) -> Tensor:
        device = next(tensor.device for tensor in inputs if isinstance(tensor, Tensor))
        lazy = Tensor._make_wrapper_subclass(kind, recipe.shape, dtype=recipe.dtype, device=device)
        lazy.recipe = ctx.recipe = recipe
        return lazy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        inputs = [
            value.detach().requires_grad_() if needed else value
            for value, needed in zip(ctx.recipe.inputs, needs, strict=True)
        ]
        leaves = [value for value, needed in zip(inputs, needs, strict=True) if needed]
        grads = iter(torch.autograd.grad(ctx.recipe.run(inputs), leaves, grad, allow_unused=True))
        return None, None, *(next(grads) if needed else None for needed in needs)


@dataclass(frozen=True)
class Deferred(Op):
    """`compute(*inputs)` as a lazy tensor."""

    compute: Callable[..., Tensor]

    def __call__(self, inputs: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # An optimizer may change parameters before the result is read.
        inputs = [value.clone() if _is_trained(value) else value for value in inputs]
        return LazyTensor.of(Recipe(self._compute_as, [dtype, *inputs], shape, dtype))

    def _compute_as(self, dtype: torch.dtype, *inputs: Any) -> Tensor:
        return self.compute(*inputs).to(dtype)


def _is_trained(value: Any) -> bool:
    base = value._base if isinstance(value, Tensor) and value._is_view() else value
    return isinstance(base, nn.Parameter) and base.requires_grad
