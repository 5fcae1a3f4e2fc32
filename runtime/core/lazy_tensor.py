"""Tensors that are computed when they are first read."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.torch_internals import (
    is_forward_ad_enabled,
    new_wrapper_tensor,
    shares_memory,
    tree_leaves,
    tree_map_only,
    without_subclass_dispatch,
)

METADATA_READS = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_meta")
    ),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_TO_ARRAY = (Tensor.numpy, Tensor.__array__)
WRITTEN_WEIGHT = (
    "this weight is computed from what lorapass stores when it is read, so it cannot be written "
    "to: change it before transform, or name its layer in train_modules and write to its entry "
    "in named_parameters()"
)
_UNFROZEN_WEIGHT = "to train a linear's whole weight, name its layer in train_modules"


@dataclass
class Recipe:
    """A postponed computation.

    `compute(*inputs)`, to run later with the gradient mode and random state of now.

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
        # A checkpoint must not count what this saves: its second run finds the value cached.
        with saving_unseen():
            return self.run(self.inputs)

    @property
    def has_run(self) -> bool:
        """Whether its `value` has been read."""
        return "value" in vars(self)

    def run(self, inputs: Sequence[Any]) -> Tensor:
        """Compute it from `inputs`, outside inference mode, whose tensors count no writes."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._grad_enabled and not _has_inference_tensor(inputs)),
            torch.random.fork_rng(devices=[]),
        ):
            torch.set_rng_state(self._random_state)
            return self.compute(*inputs)

    def gradients(self, inputs: Sequence[Any], needs: Sequence[bool], grad: Tensor) -> list[Any]:
        """The gradient of each of the `inputs` that `needs` one, from a run of its own."""
        inputs = [
            value.detach().requires_grad_() if needed else value
            for value, needed in zip(inputs, needs, strict=True)
        ]
        leaves = [value for value, needed in zip(inputs, needs, strict=True) if needed]
        grads = iter(torch.autograd.grad(self.run(inputs), leaves, grad, allow_unused=True))
        return [next(grads) if needed else None for needed in needs]


class LazyTensor(Tensor):
    """A tensor that knows only its shape and dtype, until another use computes it, once."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """The lazy result of `recipe`, with a gradient to its inputs."""
        return _Link.apply(cls, recipe, *recipe.inputs)

    @classmethod
    def unlinked(cls, recipe: Recipe) -> Self:
        """The same outside autograd's graph, for a `Function` to return and so to link."""
        device = next(tensor.device for tensor in recipe.inputs if isinstance(tensor, Tensor))
        lazy: Any = new_wrapper_tensor(cls, recipe.shape, dtype=recipe.dtype, device=device)
        lazy.recipe = recipe
        return lazy

    def computed(self) -> Tensor:
        """Its value, as an ordinary tensor."""
        return self.recipe.value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA_READS:
            with without_subclass_dispatch():
                return func(*args, **kwargs or {})
        if func in _SET_REQUIRES_GRAD and _unfreezes(args, kwargs or {}):
            raise ModelError(_UNFROZEN_WEIGHT)
        # Autograd links what a `Function` returns, and a lazy view's value would go round that.
        return _call_on_values(func, args, kwargs, watches_views=not is_within_a_function())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A graph reads `.data` this way, and its result has no link to go round.
        is_data = func is torch.ops.aten.detach.default
        return _call_on_values(func, args, kwargs, watches_views=is_data)


def computed(tensor: Tensor) -> Tensor:
    """An ordinary tensor, whether `tensor` is lazy or not."""
    return tensor.computed() if isinstance(tensor, LazyTensor) else tensor


def saving_unseen() -> contextlib.AbstractContextManager[None]:
    """A context that hides what autograd saves from the caller's hooks, which could not free it."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def is_within_a_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` runs, and autograd will link it."""
    return not (is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def _call_on_values(func: Any, args: Any, kwargs: Any, watches_views: bool) -> Any:
    """Call `func` with the values of the lazy tensors, and refuse a write to a weight."""
    if _is_idle_clamp(func, args, kwargs or {}):
        return args[0]
    lazies = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyTensor))
    weights = [lazy.computed() for lazy in lazies if lazy.recipe.is_weight]
    args, kwargs = tree_map_only(LazyTensor, computed, (args, kwargs or {}))
    if not weights:
        return func(*args, **kwargs)
    versions = _versions(weights)
    with _counting_writes(tree_leaves((args, kwargs))):
        result = func(*args, **kwargs)
    if func == _SET_DATA or versions != _versions(weights):
        raise ModelError(WRITTEN_WEIGHT)
    if func in _TO_ARRAY and not result.flags.owndata:
        result.flags.writeable = False

    def watched(tensor: Tensor) -> Tensor:
        """The tensor, made lazy if it views a weight, so that a write to it is refused too."""
        if not any(shares_memory(tensor, weight) for weight in weights):
            return tensor
        return LazyTensor.of(Recipe(lambda view: view, [tensor], tensor.shape, tensor.dtype, True))

    return tree_map_only(Tensor, watched, result) if watches_views else result


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


@contextlib.contextmanager
def _counting_writes(inputs: Sequence[Any]) -> Iterator[None]:
    """A context outside inference mode, in which some views of a weight would have no version."""
    if not torch.is_inference_mode_enabled() or _has_inference_tensor(inputs):
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def _has_inference_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.is_inference() for value in values)


def _unfreezes(args: Any, kwargs: Any) -> bool:
    """Whether it asks to train a bound weight itself, and not some tensor made from one."""
    is_bound = args[0].recipe.is_weight and type(args[0]) is not LazyTensor
    return is_bound and all((*args[1:], *kwargs.values()))


def _is_idle_clamp(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether it clamps a weight in place and changes nothing, as some models do at each step."""
    if getattr(func, "__name__", "").partition(".")[0] not in ("clamp_", "clip_"):
        return False
    if not (args and isinstance(args[0], LazyTensor) and args[0].recipe.is_weight):
        return False
    value = args[0].computed().detach()
    return torch.equal(value.clamp(*args[1:], **kwargs), value)


class _Link(torch.autograd.Function):
    """The autograd node of a lazy tensor, which a user's `Function` may take unread."""

    @staticmethod
    def forward(ctx: Any, cls: type[LazyTensor], recipe: Recipe, *inputs: Any) -> Tensor:
        ctx.recipe = recipe
        return cls.unlinked(recipe)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recipe.gradients(ctx.recipe.inputs, ctx.needs_input_grad[2:], grad)
