"""Sum a step's gradients over the data-parallel replicas."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lorapass.runtime.parallel.collectives import sum_together
from lorapass.runtime.transports.group import Group


@contextlib.contextmanager
def summing_gradients(model: nn.Module, replicas: Group | None) -> Iterator[None]:
    """Gradients from earlier steps are sums already, so they are set aside meanwhile."""
    if replicas is None or not torch.is_grad_enabled():
        yield
        return
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        terms = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        # As in one process, a parameter that no replica has used keeps no gradient.
        used = terms[0].new_tensor([p.grad is not None for p in parameters])
    finally:
        for parameter, grad in zip(parameters, earlier, strict=True):
            parameter.grad = grad
    *sums, users = sum_together(replicas, [*terms, used])
    for parameter, total, count in zip(parameters, sums, users.tolist(), strict=True):
        if count:
            parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)
