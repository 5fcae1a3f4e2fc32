"""Widen a model whose weights are fp16, once its gradients would pass through fp16 unscaled.

Within one graph, passes keep the residual stream in fp32 and scale what is left in fp16. Between
graphs, and in an untraced call, values have the model's own dtype, where small gradients vanish.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.bind.bind import owner_of
from lorapass.bind.weight_property import seen_dtype
from lorapass.decide.decisions import Decisions, SiteDecision
from lorapass.errors import ModelError
from lorapass.notices import notice
from lorapass.runtime.core.tensor_type import HALF_DTYPES
from lorapass.runtime.torch_internals import tree_leaves, tree_map_only


def adapts_in_fp16(model: nn.Module, decisions: Decisions) -> bool:
    """Whether the model sees the weight of its first adapted linear as fp16."""
    return seen_dtype(*owner_of(model, _first_adapted(decisions).parameter)) == torch.float16


def refuse_gradients(values: Any, call: str, remedy: str) -> None:
    """Make a backward pass through any of the `values` fail. Their forward use stays as it is.

    For a call that is no reason to widen the model, or comes too late for that.
    """

    def refuse(_: Tensor) -> None:
        raise ModelError(f"{call}, so small gradients would vanish in the model's fp16: {remedy}")

    for each in filter(_is_computed, tree_leaves(values)):
        each.register_hook(refuse)


def closed_to_gradients(values: Iterable[Any], call: str, remedy: str) -> tuple[Any, ...]:
    """The `values` that pass between graphs. Those in fp16 refuse their readers' gradients."""

    def closed(value: Any) -> Any:
        if _is_computed(value) and value.dtype == torch.float16:
            value = value.view_as(value)  # Readers in the graph that made it may pass.
            refuse_gradients(value, call, remedy)
        return value

    return tuple(map(closed, values))


def _is_computed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


@contextlib.contextmanager
def widening(models: Iterable[nn.Module], reason: str) -> Iterator[None]:
    """Cast fp16 tensors to fp32 for a call, and for good unless that call fails.

    The `models` are one and its references, which share its base.
    """
    held = {each for model in models for each in (*model.parameters(), *model.buffers())}
    tensors = [each for each in held if each.dtype == torch.float16]
    added = sum(each.nbytes for each in tensors)
    try:
        _cast(tensors, torch.float32)
        yield
    except BaseException:
        _cast(tensors, torch.float16)
        raise
    notice(
        f"this call is not one graph ({reason}), and its gradients would underflow in the model's "
        "fp16. So its unquantized weights and its results are in fp32 from now on, which takes "
        f"{added / 2**20:,.0f} MiB more. A model in bf16 needs no such cast"
    )


def _cast(tensors: list[Tensor], dtype: torch.dtype) -> None:
    """Each stays the same object, which a reference may share."""
    for each in tensors:
        each.data = each.data.to(dtype)
        if each.grad is not None:
            each.grad = each.grad.to(dtype)


def widened(arguments: Any, model: nn.Module, decisions: Decisions) -> Any:
    """A call's arguments. Where the model has gone from half precision to fp32, they follow it."""
    first = _first_adapted(decisions).parameter
    half = decisions.parameters[first].dtype
    if half not in HALF_DTYPES or seen_dtype(*owner_of(model, first)) != torch.float32:
        return arguments
    if not any(isinstance(each, Tensor) and each.dtype == half for each in tree_leaves(arguments)):
        return arguments  # A map would copy the caller's lists and dicts.
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype == half else x, arguments)


def _first_adapted(decisions: Decisions) -> SiteDecision:
    """A plan that adapts nothing has been refused."""
    return next(site for site in decisions.sites if site.rank)
