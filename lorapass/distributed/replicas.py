"""Finish a step's gradients: sum them over the replicas, and add them to the earlier ones."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lorapass.runtime.parallel.collectives import sum_together
from lorapass.runtime.transports.group import Group


@contextlib.contextmanager
def own_gradients(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Inside, `.grad` is this step's alone. After a failure it is as it was before."""
    earlier = [parameter.grad for parameter in parameters]
    own: list[Tensor | None] = [None] * len(parameters)
    drop_gradients(parameters)
    try:
        yield
        own = [parameter.grad for parameter in parameters]
    finally:
        for parameter, old, new in zip(parameters, earlier, own, strict=True):
            parameter.grad = new if old is None else old if new is None else old.add_(new)


def drop_gradients(parameters: Sequence[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = None


def sum_gradients(parameters: Sequence[nn.Parameter], replicas: Group) -> None:
    """As in one process, a parameter that no replica has used keeps no gradient."""
    terms = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32, device="cpu")
    if terms[0].is_cpu:
        *sums, users = sum_together(replicas, [*terms, used])
    else:
        sums, users = sum_together(replicas, terms), replicas.all_reduce(used)
    for parameter, total, count in zip(parameters, sums, users.tolist(), strict=True):
        parameter.grad = total if count else None
