"""A copy of a model that takes no memory, to look at without changing the original."""

import copy

import torch
from torch import Tensor, nn

# Smaller buffers are copied, since code may index with their values.
_LARGE_BUFFER = 2**20


def stub_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros of the same shape, in one element of memory."""
    return torch.zeros((), dtype=dtype or tensor.dtype, device="cpu").expand(tensor.shape)


def is_stub(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def weightless_twin(model: nn.Module) -> nn.Module:
    """A frozen CPU copy whose parameters are stubs, tied as the original's are."""
    copies: dict[int, object] = {
        id(parameter): nn.Parameter(stub_like(parameter), requires_grad=False)
        for parameter in model.parameters()
    }
    for module in model.modules():
        for value in (v for v in vars(module).values() if isinstance(v, Tensor)):
            if is_stub(value):  # Another pipeline stage's weight, which a copy would spread out.
                copies[id(value)] = value
            elif not value.is_leaf:  # State from an earlier call, which deepcopy refuses.
                copies[id(value)] = value.detach().to("cpu", copy=True)
    for buffer in model.buffers():
        is_large = buffer.numel() > _LARGE_BUFFER
        if is_large or buffer.is_meta:
            stub = stub_like(buffer)
            copies[id(buffer)] = stub if is_large else stub.clone()
        else:
            copies[id(buffer)] = buffer.detach().to("cpu", copy=True)
    return copy.deepcopy(model, copies)
