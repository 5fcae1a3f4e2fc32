"""Bring the rest of a bound model to the device that its weights are on."""

import torch
from torch import Tensor, nn

from lorapass.bind.bind import PLACEHOLDER
from lorapass.capture.weightless import is_stub


def move_the_rest(model: nn.Module, device: torch.device) -> None:
    """Move the buffers, and the empty parameter of a stage that has no adapter."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = moved[buffer]
    if PLACEHOLDER in model._parameters:
        model._parameters[PLACEHOLDER] = nn.Parameter(torch.empty(0, device=device))


def move_stubs(model: nn.Module, device: torch.device) -> None:
    """Move the stubs of other stages' weights, which a trace needs on the device of the rest."""
    # Holding each old stub keeps its id unique.
    moved: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            is_absent = isinstance(value, nn.Parameter) or (
                isinstance(value, Tensor) and is_stub(value)
            )
            if is_absent and value.device != device:
                _, stub = moved.setdefault(id(value), (value, _stub_on(value, device)))
                vars(module)[name] = stub


def _stub_on(stub: Tensor, device: torch.device) -> Tensor:
    zeros = torch.zeros((), dtype=stub.dtype, device=device).expand(stub.shape)
    return nn.Parameter(zeros, stub.requires_grad) if isinstance(stub, nn.Parameter) else zeros
