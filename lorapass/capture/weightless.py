"""A copy of a model that takes no memory, to look at without changing the original."""

import torch
from torch import Tensor, nn

from lorapass.capture.graph_modules.normalize import normalized_copy

# Smaller buffers are copied, since code may index with their values.
_LARGE_BUFFER = 2**20


def stub_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros of the same shape, in one element of memory."""
    return torch.zeros((), dtype=dtype or tensor.dtype, device="cpu").expand(tensor.shape)


def is_stub(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def call_state(model: nn.Module) -> list[Tensor]:
    """What modules have kept of an earlier call, with its history, which deepcopy refuses."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, Tensor) and not value.is_leaf]


def weightless_copy(model: nn.Module) -> nn.Module:
    """A frozen CPU copy whose parameters are stubs, tied as the original's are."""
    copies: dict[int, object] = {
        id(parameter): nn.Parameter(stub_like(parameter), requires_grad=False)
        for parameter in model.parameters()
    }
    copies.update((id(state), state.detach().to("cpu", copy=True)) for state in call_state(model))
    for module in model.modules():
        # Another pipeline stage's weights, which a copy would spread out.
        stubs = (v for v in vars(module).values() if isinstance(v, Tensor) and is_stub(v))
        copies.update((id(stub), stub) for stub in stubs)
    for buffer in model.buffers():
        is_large = buffer.numel() > _LARGE_BUFFER
        if is_large or buffer.is_meta:
            stub = stub_like(buffer)
            copies[id(buffer)] = stub if is_large else stub.clone()
        else:
            copies[id(buffer)] = buffer.detach().to("cpu", copy=True)
    return normalized_copy(model, copies)
