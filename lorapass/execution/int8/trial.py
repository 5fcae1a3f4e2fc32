"""Measure on a few of the user's tokens what int8, and what bf16, change in the gradients."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.capture.labels import Labelling
from lorapass.chat.images import without_row_images
from lorapass.distributed.replicas import drop_gradients
from lorapass.execution.int8.bf16_imitation import imitating_bf16
from lorapass.microbatching.microbatches import Batch, keys_of_labels
from lorapass.runtime.core.int8_backward import allowing_int8
from lorapass.runtime.random.generators import keeping_random_states
from lorapass.runtime.tokens.tally import counting_tokens
from lorapass.runtime.torch_internals import has_saved_tensor_hooks

_LEAST_TOKENS, _LEAST_LABELS, _MOST_LABELS = 64, 8, 128


def trial_fallback_reason(model: nn.Module, batch: Batch, labelling: Labelling | None) -> str:
    """Why this call cannot be repeated for a trial. Empty if it can."""
    labels = None if labelling is None else batch.get(labelling.key)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return "where lorapass sees no label for each token"
    values = without_row_images(batch).values()
    if not all(isinstance(value, Tensor | int | float | str | None) for value in values):
        return "in a call with objects, such as a cache, among its arguments"
    trained = _trained(model)
    if not trained or not all(isinstance(each, nn.Parameter) for each in trained):
        return "unless the model's own parameters are trained"
    if has_saved_tensor_hooks() or _has_hooks(model, trained):
        return "while hooks would see the trial's runs"
    return ""


def probe_of(batch: Batch, labelling: Labelling) -> Batch | None:
    """The batch with its first labels alone, or None if it is too small to tell anything.

    The same shapes need no new trace, and the tokens that no label needs are skipped.
    """
    keys, ignored = keys_of_labels(batch, labelling), labelling.ignore_index
    labels = batch[keys[-1]]
    counts = labels != ignored
    counts[:, : labelling.shift if len(keys) == 1 else 0] = False
    mask = batch.get(labelling.mask or ("attention_mask" if labelling.shift else ""))
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        counts &= mask.bool()
    if labels.numel() < _LEAST_TOKENS or counts.sum() < _LEAST_LABELS:
        return None
    counts &= counts.flatten().cumsum(0).view(labels.shape) <= _MOST_LABELS
    probe = {**batch, keys[-1]: labels.clone().masked_fill_(~counts, ignored)}
    return {
        name: value.detach().requires_grad_() if getattr(value, "requires_grad", False) else value
        for name, value in probe.items()
    }


def squared_changes(
    model: nn.Module, weights: Collection[int], run: Callable[[], Any]
) -> tuple[float, float, float]:
    """The squared norms of the gradient, and of what int8 and bf16 change in it.

    `run` sets `.grad`. `weights` has the ids of the bound weights, which no call writes to.
    """
    trained, restore = _trained(model), _restorer_of(model, weights)

    def gradients(in_int8: bool) -> list[Tensor]:
        with _leaving_no_trace(trained, restore), allowing_int8(in_int8):
            run()
            return [torch.zeros(()) if p.grad is None else p.grad.to_dense() for p in trained]

    def squared_change(changed: Sequence[Tensor]) -> float:
        pairs = zip(plain, changed, strict=True)
        return sum(float(torch.dist(old.float(), new.float())) ** 2 for old, new in pairs)

    plain = gradients(in_int8=False)
    by_int8 = squared_change(gradients(in_int8=True))
    with imitating_bf16():
        by_bf16 = squared_change(gradients(in_int8=False))
    return squared_change([torch.zeros(())] * len(plain)), by_int8, by_bf16


def set_gradients(model: nn.Module, loss: Tensor) -> None:
    """Compute the gradients and assign them.

    `loss.backward()` would also wake what waits for gradients, such as DDP around the model.
    """
    trained = _trained(model)
    grads = torch.autograd.grad(loss, trained, allow_unused=True)
    for parameter, grad in zip(trained, grads, strict=True):
        parameter.grad = grad


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _has_hooks(model: nn.Module, trained: Sequence[nn.Parameter]) -> bool:
    """Other than those of transformers, which keep nothing from one call to the next."""
    tables: list[Any] = [(p._backward_hooks, p._post_accumulate_grad_hooks) for p in trained]
    for each in model.modules():
        tables.append((each._forward_pre_hooks, each._forward_hooks, each._backward_hooks))
    hooks = (hook for group in tables for table in group if table for hook in table.values())
    modules = (str(getattr(hook, "__module__", "")) for hook in hooks)
    return any(not module.startswith("transformers.") for module in modules)


@contextlib.contextmanager
def _leaving_no_trace(
    trained: Sequence[nn.Parameter], restore: Callable[[], None]
) -> Iterator[None]:
    earlier = [parameter.grad for parameter in trained]
    drop_gradients(trained)
    try:
        with keeping_random_states(), counting_tokens():
            yield
    finally:
        restore()
        for parameter, grad in zip(trained, earlier, strict=True):
            parameter.grad = grad


def _restorer_of(model: nn.Module, weights: Collection[int]) -> Callable[[], None]:
    """A call may change buffers and counters, such as a batch norm's statistics."""

    def state_in(table: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in table.items() if type(v) in (int, float) or isinstance(v, Tensor)}

    tables = [table for each in model.modules() for table in (each._buffers, vars(each))]
    entries = [(table, state_in(table)) for table in tables]
    values = [(each, each.clone()) for each in model.buffers() if id(each) not in weights]
    return functools.partial(_restore, entries, values)


def _restore(
    entries: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    values: Sequence[tuple[Tensor, Tensor]],
) -> None:
    for table, earlier in entries:
        table.update(earlier)
    for buffer, value in values:
        if not torch.equal(buffer, value):
            buffer.data.copy_(value)
